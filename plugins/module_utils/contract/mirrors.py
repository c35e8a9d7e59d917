"""What the nodes' checkpoint mirrors record, and what workers and other mirrors ask of them."""

from typing import Literal, Optional, TypedDict

from .documents import Format
from .messages import Call, Empty
from .snapshots import File, Snapshot, Stamps, State

# Why a folder is taken to be between two saves. Its workers have all made a step, with or without writing in
# the `background` before that. They have come to their `end`, or have ended by themselves on a `stop`. Or
# no worker says anything, and the folder is at `rest`.
Evidence = Literal["steps", "background", "end", "stop", "rest"]


class Plan(TypedDict):
    """What the supervisor tells the mirror that it starts for an attempt."""

    host: str
    addresses: dict[str, str]  # Of the trainers, in rank order.
    islands: Optional[dict[str, str]]  # The other islands' addresses, in the order in which they get a copy.
    procs: int
    epoch: list[int]
    cut_short: bool  # Whether the last attempt, of any launch, may have ended in mid-save.
    folder: str
    store: str
    channels: str


class Moved(TypedDict):
    """A script has renamed a folder, or removed it."""

    source: str
    target: Optional[str]
    step: int  # The last before it.


class Move(Moved):
    is_back: bool  # By the next cut, another folder had the source's name.


class Cut(TypedDict):
    """One node's folder between two saves, as its difference from the cut before."""

    number: int
    evidence: Evidence
    after: int  # The last step at which the folder was still as in the cut before.
    steps: Optional[list[int]]  # The first and the last at which all its workers found it so.
    written: dict[str, File]  # A file has no digest until it has been copied to the store.
    deleted: Stamps
    moves: list[Move]


class Record(TypedDict):
    """A node's cuts in one attempt, from the last that a snapshot has."""

    epoch: list[int]
    procs: int
    cuts: list[Cut]
    has_stepped: bool
    known: Stamps  # The folder's files as of the last cut, and those that the mirror has put there since.
    folders: list[str]
    logs: list[str]
    restless: list[str]  # Small files that change all the time.


class Asked(TypedDict):
    # `stored` waits until the cuts' files are in the store. `present` adds a cut of the folder as it is now.
    stored: bool
    present: bool


class Offer(TypedDict):
    procs: int  # The node's workers in the attempt of these cuts.
    cuts: list[Cut]
    has_stepped: bool
    is_at_cut: bool  # Whether the folder is still as in the last cut that has evidence.
    trains: bool  # Whether the node's workers may still write.
    folders: list[str]  # Only with `present`.


class Keep(TypedDict):
    snapshot: Snapshot


class Tidy(TypedDict):
    gone: dict[str, list[list[int]]]  # By name, the stamps of what the script has deleted or replaced.


class Restore(Tidy):
    current: list[str]  # The hosts that took part in the last attempt.


class Wanted(TypedDict):
    file: File


class Copy(Keep):
    host: str
    address: str


class Copied(TypedDict):
    is_done: bool


class Step(TypedDict):
    worker: int  # Its process id.
    step: int
    next: int  # A later step at which it is sure to ask.
    is_writing: bool  # Another of its threads is in the middle of a save.
    is_last: bool  # Its further steps are replayed from a CUDA graph, and cannot be seen.


class Looked(TypedDict):
    is_early: bool  # The worker should ask again, as another of this node has yet to reach the step.


class Left(TypedDict):
    """A worker is exiting, and not for an uncaught exception."""

    worker: int
    is_told: bool  # By SIGTERM, which torchrun may send before the supervisor does.
    interrupted: list[str]  # Its files of a save to which its handler of SIGTERM has not returned.


class Name(TypedDict):
    name: str


class Need(Name):
    purpose: Literal["read", "list", "remove"]
    is_synchronised: bool  # Whether the script may have met other hosts since it last asked.


class Absent(TypedDict):
    names: list[str]  # Of the files that are listed or removed, those that lie only on other hosts.
    stale: list[str]  # Of those that are listed, the ones that another host has removed or renamed.


RECORD = Format(Record)

PING = Call("ping", Empty, Empty, "mirror")
STATE = Call("state", Empty, State, "mirror")
OFFER = Call("offer", Asked, Offer, "mirror")
KEEP = Call("keep", Keep, Empty, "mirror")
TIDY = Call("tidy", Tidy, Empty, "mirror")
RESTORE = Call("restore", Restore, Empty, "mirror")
STORE = Call("store", Wanted, Wanted, "mirror")
COPY = Call("copy", Copy, Copied, "mirror")
NEWEST = Call("newest", Empty, Snapshot, "store")
# From a worker to the mirror on its own node.
STEP = Call("step", Step, Looked, "mirror")
LEFT = Call("left", Left, Empty, "mirror")
MOVED = Call("moved", Moved, Empty, "mirror")
APPENDS = Call("appends", Name, Empty, "mirror")
NEED = Call("need", Need, Absent, "mirror")
