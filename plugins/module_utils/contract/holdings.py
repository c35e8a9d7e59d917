"""What a host holds of a job from its earlier launches."""

from contextlib import suppress
from typing import IO, Optional, TypedDict

from .documents import Damaged
from .files import open_beneath
from .jobs import Launch
from .snapshots import SNAPSHOT_STATE, State, describe_checkpoint
from .state import DataDir


class Checkpoint(TypedDict):
    folder: str
    id: list[int]  # Of its snapshot.
    description: str


class Holding(TypedDict):
    launch: Optional[Launch]  # The last of this name here. Its nodes are cut down to this host.
    checkpoint: Optional[Checkpoint]


def holding(data: DataDir, job: str, host: str) -> Holding:
    last, state = data.last(job).salvage(), snapshot_state(data, job)
    if launch := data.launch(job, last["launch"]).launch.salvage() if last else None:
        launch["nodes"] = {name: node for name, node in launch["nodes"].items() if name == host}
    if state and state["snapshots"] and (description := describe_checkpoint(state["snapshots"][0])):
        checkpoint = Checkpoint(
            folder=state["folder"], id=state["snapshots"][0]["id"], description=description
        )
        return Holding(launch=launch, checkpoint=checkpoint)
    return Holding(launch=launch, checkpoint=None)


def snapshot_state(data: DataDir, job: str) -> Optional[State]:
    """For root. The job can write in this folder, so no link is followed."""
    with suppress(FileNotFoundError, Damaged), open_beneath(data.snapshots(job), "state.json") as stream:
        return SNAPSHOT_STATE.decode(stream.read(), name="state.json")
    return None


def open_blob(data: DataDir, job: str, digest: str) -> IO[bytes]:
    return open_beneath(data.snapshots(job), "blobs", digest)
