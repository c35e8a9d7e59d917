"""A queued launch. Each host that it may get holds an entry for it, and one, its scheduler, starts it."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Optional, TypedDict

from .allocation import ResourceRequest
from .documents import Document, Format
from .jobs import Launch, Named, Order, ownership_of
from .messages import Call, Empty
from .state import StateDir


class QueueEntry(TypedDict):
    order: Order  # Its launch has all the hosts that it may get, and the scheduler as its leader.
    secrets: dict[str, str]
    wish: ResourceRequest
    queued_at: float
    # Only the scheduler changes these two.
    round: int  # How often the chosen leader has declined.
    chosen: Optional[Launch]


class Waiting(Named):
    """What anyone may know of a queue entry."""

    number: int
    identity: str
    scheduler: str
    hosts: list[str]
    count: Optional[int]
    queued_at: float
    continues: bool  # It continues its name's latest run, whatever that is.
    datasets: dict[str, str]


class Claim(TypedDict):
    round: int
    blocks: bool  # Whether later launches must wait for it. Not while its hosts are missing.


class Claims(TypedDict):
    claims: dict[str, Claim]  # By launch.


class Tenant(TypedDict):
    """The launch that holds a node."""

    name: str
    launch: str
    run: str
    identity: str


class Offers(TypedDict):
    holds: list[str]  # The launches among those whose entry this node has.
    promised: Optional[str]  # The one for which it now keeps itself free.
    tenant: Optional[Tenant]


class Begin(TypedDict):
    launch: Launch
    round: int


class Begun(TypedDict):
    began: bool
    ended: bool


class Kept(TypedDict):
    launches: dict[str, list[str]]  # Each with the hosts that still need their entries.


QUEUE_ENTRY = Format(QueueEntry)
CLAIM = Call("claim", Claims, Offers)
BEGIN = Call("begin", Begin, Begun)
KEPT = Call("kept", Empty, Kept)


def place(state: StateDir, launch_id: str) -> Document[QueueEntry]:
    return QUEUE_ENTRY.at(state.queue / f"{launch_id}.json")


def held(state: StateDir, damage: Optional[list[str]] = None) -> list[QueueEntry]:
    """In order of arrival, which is the same on all hosts."""
    found = filter(None, (QUEUE_ENTRY.at(path).salvage(damage) for path in state.queue.glob("[!.]*.json")))
    return sorted(found, key=lambda entry: (entry["order"]["launch"]["number"], id_of(entry)))


def id_of(entry: QueueEntry) -> str:
    return entry["order"]["launch"]["id"]


def waiting(entry: QueueEntry) -> Waiting:
    launch = entry["order"]["launch"]
    return Waiting(
        **ownership_of(launch),
        name=launch["name"],
        launch=launch["id"],
        number=launch["number"],
        identity=launch["identity"],
        scheduler=launch["leader"],
        hosts=entry["wish"]["hosts"],
        count=entry["wish"]["count"],
        started_by=launch["started_by"],
        queued_at=entry["queued_at"],
        continues=launch.get("resume", "always") == "always",
        datasets=launch.get("datasets", {}),
    )


@contextmanager
def locked(state: StateDir) -> Iterator[None]:
    """The host's modules and its node both write the order and the entries, one at a time."""
    state.control.mkdir(parents=True, exist_ok=True)  # After a teardown, runs can still be removed.
    with state.order_lock.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
