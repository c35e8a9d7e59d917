"""Snapshots of job_checkpoint_dir: what a node stores of them."""

import time
from typing import Optional, TypedDict

from .documents import Format
from .transfers import Entry

Stamps = dict[str, list[int]]  # A file's name -> its size and modification time.

# Where job_checkpoint_dir is one file, its name in a snapshot is this prefix and the file's own name.
SINGLE_FILE = "./"
# In the id of the last snapshot of an island that has finished, so that it outranks the other islands'.
# The term of its shared weights follows it.
RESULT_ATTEMPT = 1 << 30


class File(Entry):
    stamp: list[int]
    writer: str


class _SnapshotExtras(TypedDict, total=False):
    restless: list[str]  # Files that were changing all the time, and so are no checkpoint.
    newest: Optional[str]  # The file that names its checkpoint, or None if it holds none.


class Snapshot(_SnapshotExtras):
    id: list[int]  # The launch, the attempt and a count, so that a later snapshot compares greater.
    files: dict[str, File]


class _StateExtras(TypedDict, total=False):
    seed: Snapshot  # From job_resume_from. It is used only if the nodes turn out to hold no checkpoint.
    trains: bool  # Only in answers: whether this node's workers may still write.


class State(_StateExtras):
    folder: str
    epoch: list[int]  # The launch and attempt for which the folder was last restored.
    members: list[str]  # The trainers of that attempt.
    restoring: bool  # A restore has begun to change the folder and has not finished.
    seen: Stamps  # The files in the folder that the snapshots already account for.
    snapshots: list[Snapshot]  # The newest first.


SNAPSHOT_STATE = Format(State)


def newest_file(snapshot: Snapshot) -> Optional[str]:
    """To release 0.3.0, which did not record it, any file was a checkpoint."""
    files = snapshot["files"]
    return snapshot.get("newest", max(files, key=lambda name: files[name]["stamp"][1], default=None))


def describe_checkpoint(snapshot: Snapshot) -> Optional[str]:
    if (name := newest_file(snapshot)) is None:
        return None
    entry = snapshot["files"][name]
    written = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(entry["stamp"][1] // 10**9))
    return f"{name.removeprefix(SINGLE_FILE)}, written by {entry['writer']} at {written}"


def digests_of(*snapshots: Snapshot) -> set[str]:
    return {entry["digest"] for each in snapshots for entry in each["files"].values() if entry["digest"]}
