"""Snapshots of job_checkpoint_dir: what a node stores of them, and what the nodes' mirrors ask each other."""

from dataclasses import dataclass
from typing import Generic, Optional, TypedDict, TypeVar

from .documents import Format

Stamps = dict[str, list[int]]  # A file's name -> its size and modification time.

Q = TypeVar("Q")
A = TypeVar("A")


class File(TypedDict):
    stamp: list[int]
    mode: int
    digest: Optional[str]
    link: Optional[str]
    writer: str


class Snapshot(TypedDict):
    id: list[int]  # The launch, the attempt and a count, so that a later snapshot compares greater.
    files: dict[str, File]


class State(TypedDict):
    folder: str
    epoch: list[int]  # The launch and attempt for which the folder was last restored.
    members: list[str]  # The trainers of that attempt.
    restoring: bool  # A restore has begun to change the folder and has not finished.
    seen: Stamps  # The files in the folder that the snapshots already account for.
    snapshots: list[Snapshot]  # The newest first.


class Changes(TypedDict):
    """How a node's folder differs from what it has `seen`."""

    stamps: Stamps
    written: dict[str, File]
    deleted: list[str]
    broken: list[str]


class Plan(TypedDict):
    """What the supervisor tells the mirror that it starts for an attempt."""

    host: str
    addresses: dict[str, str]  # Of the trainers, in rank order.
    epoch: list[int]
    cut_short: bool  # Whether the last attempt, of any launch, may have ended in mid-save.
    folder: str
    store: str
    channels: str


class Nothing(TypedDict):
    pass


class Keep(TypedDict):
    snapshot: Snapshot
    seen: dict[str, Stamps]  # For each host, the files of its folder that the snapshot accounts for.


class Restore(TypedDict):
    current: list[str]  # The hosts that took part in the last attempt.


@dataclass(frozen=True)
class Operation(Generic[Q, A]):
    """An HTTP POST from the conductor to a replica, with JSON each way."""

    name: str
    request: type[Q]
    answer: type[A]


STATE = Operation("state", Nothing, State)
LOOK = Operation("look", Nothing, Stamps)
STAGE = Operation("stage", Nothing, Changes)
KEEP: Operation[Keep, None] = Operation("keep", Keep, type(None))
RESTORE: Operation[Restore, None] = Operation("restore", Restore, type(None))

SNAPSHOT_STATE = Format(State)
