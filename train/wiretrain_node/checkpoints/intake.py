"""Takes a checkpoint from outside the launch into this node's store. The next restore spreads it."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import IO

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError, listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Empty
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import NEWEST
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.schema import parse
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import Snapshot, digests_of

from ..transport import blobs, calls
from .coordinator import SILENT_SECONDS
from .disk import RealDisk
from .layouts import checkpoint_files
from .replica import KEPT_SNAPSHOTS, state_for


def take_in(snapshot: Snapshot, disk: RealDisk, folder: str) -> None:
    """A snapshot with no id is from job_resume_from. Any other competes with this node's own by its id."""
    if digests_of(snapshot) - disk.digests():
        raise WiretrainError("some of its files are damaged or have not arrived.")
    state = state_for(folder, disk.load())
    if snapshot["id"]:
        others = (each for each in state["snapshots"] if each["id"] != snapshot["id"])
        state["snapshots"] = sorted((snapshot, *others), key=lambda each: each["id"])[::-1][:KEPT_SNAPSHOTS]
    elif checkpoint_files(snapshot):
        state["seed"] = snapshot
    else:
        raise WiretrainError(f"it holds no checkpoint, only {listed(snapshot['files'])}.")
    disk.save(state)


def read_seed(archive: IO[bytes], disk: RealDisk) -> Snapshot:
    snapshot = parse(Snapshot, archive.readline())
    disk.add_bundle(archive)
    return snapshot


def fetch_newest(address: str, disk: RealDisk) -> Snapshot:
    snapshot = calls.ask(address, NEWEST, Empty(), timeout=SILENT_SECONDS)
    lacking = sorted(digests_of(snapshot) - disk.digests())
    with blobs.fetch(address, "store", lacking, timeout=SILENT_SECONDS) as bundle:
        disk.add_bundle(bundle)
    return snapshot


def main() -> None:
    """`take-in STORE FOLDER ORIGIN [ADDRESS]` reads job_resume_from on its input, or else asks ADDRESS."""
    store, folder, origin, *address = sys.argv[2:]
    try:
        disk = RealDisk(Path(store), Path(folder))
        take_in(
            fetch_newest(address[0], disk) if address else read_seed(sys.stdin.buffer, disk), disk, folder
        )
    except (OSError, WiretrainError) as error:
        sys.exit(f"cannot take the checkpoint from {origin}: {error}")
    print(f"took the checkpoint from {origin}")
