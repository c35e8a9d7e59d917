"""What the snapshot coordinator asks of the nodes' checkpoint mirrors."""

from typing import TypedDict

from .messages import Call, Empty
from .snapshots import File, Snapshot, Stamps, State


class Changes(TypedDict):
    """How a node's folder differs from what it has `seen`."""

    stamps: Stamps
    written: dict[str, File]
    deleted: list[str]
    removed: list[str]  # The folders that have gone with the deleted files.
    broken: list[str]


class Plan(TypedDict):
    """What the supervisor tells the mirror that it starts for an attempt."""

    host: str
    addresses: dict[str, str]  # Of the trainers, in rank order.
    epoch: list[int]
    cut_short: bool  # Whether the last attempt, of any launch, may have ended in mid-save.
    is_island: bool
    folder: str
    store: str
    channels: str


class Look(TypedDict):
    stamps: Stamps


class Stage(TypedDict):
    skip: list[str]  # Files that are not worth copying yet.


class Keep(TypedDict):
    snapshot: Snapshot
    seen: dict[str, Stamps]  # For each host, the files of its folder that the snapshot accounts for.


class Restore(TypedDict):
    current: list[str]  # The hosts that took part in the last attempt.


PING = Call("ping", Empty, Empty, "mirror")
STATE = Call("state", Empty, State, "mirror")
LOOK = Call("look", Empty, Look, "mirror")
STAGE = Call("stage", Stage, Changes, "mirror")
KEEP = Call("keep", Keep, Empty, "mirror")
RESTORE = Call("restore", Restore, Empty, "mirror")
NEWEST = Call("newest", Empty, Snapshot, "store")
