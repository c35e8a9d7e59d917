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


class _FileExtras(Entry, total=False):
    epoch: list[int]  # The attempt that has written it.
    origin: str  # Until it has a digest: its name on its writer, where rank 0's renames have no effect.
    is_log: bool  # It grows at its end, and is never set back.
    is_early: bool  # A job without a checkpoint wrote it before its first step.
    is_restless: bool  # It was changing all the time.
    is_broken: bool  # Its format shows that it was not written to its end.
    stands_alone: bool  # The helper has written it, so it is a whole save.


class File(_FileExtras):
    stamp: list[int]
    writer: str


class _HabitExtras(TypedDict, total=False):
    by_worker: list[str]  # The patterns of which each worker wrote one file.


class Habit(_HabitExtras):
    """What a script's saves have had in common."""

    patterns: list[str]  # Of their files' names, in the order of writing.
    is_shared: bool  # Whether several hosts wrote them.


class _SnapshotExtras(TypedDict, total=False):
    restless: list[str]  # Where release 0.4.0 has listed the files with `is_restless`.
    newest: Optional[str]  # The file that names its checkpoint, or None if it holds none.
    own: dict[str, dict[str, File]]  # By host, its versions of the names that a lower rank has written too.
    cuts: dict[str, int]  # By host, the last cut that it has, of the attempt in its id.
    has_stepped: bool  # Whether the run's workers are known to make steps.
    habit: Habit


class Snapshot(_SnapshotExtras):
    id: list[int]  # The launch, the attempt and a count, so that a later snapshot compares greater.
    files: dict[str, File]


class _StateExtras(TypedDict, total=False):
    seed: Snapshot  # From job_resume_from. It is used only if the nodes turn out to hold no checkpoint.
    copies: dict[str, Snapshot]  # The newest of other islands, by host.
    folders: list[str]  # Those within the folder when it was last restored.


class State(_StateExtras):
    folder: str
    epoch: list[int]  # The launch and attempt for which the folder was last restored.
    members: list[str]  # The trainers of that attempt.
    restoring: bool  # A restore has begun to change the folder and has not finished.
    seen: Stamps  # The files in the folder when it was last restored.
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
    versions = (files for each in snapshots for files in (each["files"], *each.get("own", {}).values()))
    return {entry["digest"] for files in versions for entry in files.values() if entry["digest"]}


def files_for(host: str, snapshot: Snapshot) -> dict[str, File]:
    return snapshot["files"] | snapshot.get("own", {}).get(host, {})
