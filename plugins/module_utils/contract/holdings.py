"""What one host holds of each run."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import IO, Optional, TypedDict

from .documents import Damaged
from .files import open_beneath
from .jobs import JobRecord, Launch, name_of, run_of
from .snapshots import SNAPSHOT_STATE, State, describe_checkpoint
from .state import DataDir, LaunchDir

# Where the helper saves by default, and the examples one folder further down.
HELPERS_FILES = ("checkpoints/step-*.pt", "checkpoints/*/step-*.pt")


class Checkpoint(TypedDict):
    folder: str
    id: list[int]  # Of its snapshot.
    description: str


class Holding(TypedDict):
    run: str
    job: JobRecord  # Of the run's last launch on this host, in brief.
    launch: Optional[Launch]  # The same launch. Its nodes are cut down to this host.
    folders: list[str]  # Those that have launched in this run.
    fetched_by: list[str]  # The folders that have fetched all of it since that launch has ended.
    checkpoint: Optional[Checkpoint]
    has_helpers_checkpoint: bool


def holdings(data: DataDir, names: Optional[Collection[str]], host: str) -> list[Holding]:
    """The runs of these names, or of all."""
    wanted = [run for run in data.runs() if names is None or name_of(run) in names]
    records = {name: list(launches(data, name)) for name in set(map(name_of, wanted))}
    found = []
    for run in wanted:
        own = [job for job in records[name_of(run)] if run_of(job) == run]
        if job := data.last(run).salvage() or (own[-1] if own else None):
            found.append(_holding(data, job, [*own, job], host))
    return found


def launches(data: DataDir, name: str) -> Iterator[JobRecord]:
    """The records of this name, oldest first. They outlive their runs."""
    records = filter(None, (LaunchDir(folder).result.salvage() for folder in data.logs(name).glob("*")))
    yield from sorted(map(in_brief, records), key=lambda job: job["number"])


def in_brief(job: JobRecord) -> JobRecord:
    """Without the parts that grow with the fleet or the job."""
    brief: JobRecord = {**job, "nodes": {}, "restarts": []}
    return {**brief, "failure": {**job["failure"], "output": ""}} if job["failure"] else brief


def snapshot_state(data: DataDir, run: str) -> Optional[State]:
    """For root. The job can write in this folder, so no link is followed."""
    with suppress(FileNotFoundError, Damaged), open_beneath(data.snapshots(run), "state.json") as stream:
        return SNAPSHOT_STATE.decode(stream.read(), name="state.json")
    return None


def open_blob(data: DataDir, run: str, digest: str) -> IO[bytes]:
    return open_beneath(data.snapshots(run), "blobs", digest)


def _holding(data: DataDir, job: JobRecord, records: list[JobRecord], host: str) -> Holding:
    run = run_of(job)
    if launch := data.launch(run, job["launch"]).launch.salvage():
        launch["nodes"] = {name: node for name, node in launch["nodes"].items() if name == host}
    return Holding(
        run=run,
        job=in_brief(job),
        launch=launch,
        folders=sorted({each["folder"] for each in records if "folder" in each}),
        fetched_by=[each for each, its in data.receipts_for(run, job["launch"]).items() if not its["left"]],
        checkpoint=_checkpoint(data, run),
        has_helpers_checkpoint=any(any(data.output(run).glob(pattern)) for pattern in HELPERS_FILES),
    )


def _checkpoint(data: DataDir, run: str) -> Optional[Checkpoint]:
    state = snapshot_state(data, run)
    if state and state["snapshots"] and (description := describe_checkpoint(state["snapshots"][0])):
        return Checkpoint(folder=state["folder"], id=state["snapshots"][0]["id"], description=description)
    return None
