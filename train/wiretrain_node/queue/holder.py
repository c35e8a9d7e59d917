"""A node's answers to the schedulers of the entries that it holds. It does no I/O of its own.

A free node promises itself to the earliest launch whose scheduler keeps asking. All nodes agree on what is
earlier, so no two launches can wait for each other.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import Launch, Order
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import A, Call, Empty, Q
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.queue_entries import (
    KEPT,
    Begin,
    Begun,
    Claims,
    Offers,
    QueueEntry,
    Tenant,
    id_of,
)

PATIENCE_SECONDS = 30  # No one waits for longer behind a launch whose scheduler or hosts are silent.
PROMISE_SECONDS = 15
DOUBT_SECONDS = 1.5  # A queue entry that has not been claimed for so long may be spent.


class Surroundings(Protocol):
    """All that the queue needs of the node."""

    @property
    def host(self) -> str: ...

    def now(self) -> float: ...

    def entries(self) -> list[QueueEntry]:
        """In order of arrival."""

    def update(self, entry: QueueEntry) -> bool:
        """Write it durably, unless it has been withdrawn."""

    def delete(self, launch: str) -> None: ...

    def tenant(self) -> Tenant | None:
        """The launch that holds this node."""

    def has_begun(self, launch: Launch) -> bool: ...

    def start(self, order: Order, secrets: dict[str, str]) -> bool:
        """Durably, unless the node has been taken or the entry withdrawn."""

    def members(self) -> dict[str, str]:
        """The addresses of the whole mesh."""

    def ask(self, addresses: Mapping[str, str], call: Call[Q, A], request: Q) -> dict[str, A]:
        """The answers of the hosts that give one."""


class Promise(NamedTuple):
    launch: str
    round: int
    until: float


class Holder:
    def __init__(self, node: Surroundings) -> None:
        self._node = node
        self._claimed: dict[str, tuple[float, bool]] = {}  # When, and whether it blocks later ones.
        self._promise: Promise | None = None

    def offer(self, request: Claims) -> Offers:
        now, claims, tenant = self._node.now(), request["claims"], self._node.tenant()
        launches = (entry["order"]["launch"] for entry in self._node.entries())
        held = [launch["id"] for launch in launches if not self._node.has_begun(launch)]
        for launch in held:
            self._claimed.setdefault(launch, (now, True))
            if launch in claims:
                self._claimed[launch] = now, claims[launch]["blocks"]
        first = next((launch for launch in held if self._blocks(launch, now)), None)
        is_free = tenant is None and first in claims and self._promised(held, now) in (None, first)
        if is_free and first:
            self._promise = Promise(first, claims[first]["round"], now + PROMISE_SECONDS)
        holds = [launch for launch in held if launch in claims]
        return Offers(holds=holds, promised=first if is_free else None, tenant=tenant)

    def begin(self, request: Begin) -> Begun:
        """A leader begins only on this round's promise, so a call that arrives late starts nothing."""
        node, launch = self._node, request["launch"]
        entries = {id_of(entry): entry for entry in node.entries()}
        entry = entries.get(launch["id"])
        if node.has_begun(launch):
            tenant = node.tenant()
            return Begun(began=True, ended=tenant is None or tenant["launch"] != launch["id"])
        promised = self._promised(list(entries), node.now())
        if launch["leader"] == node.host:
            may = bool(promised and self._promise and self._promise[:2] == (launch["id"], request["round"]))
        else:
            may = promised in (None, launch["id"])
        if promised == launch["id"]:
            self._promise = None
        began = bool(may and entry and node.start({**entry["order"], "launch": launch}, entry["secrets"]))
        return Begun(began=began, ended=False)

    def tidy(self) -> None:
        """Delete the entries that their schedulers no longer need. A scheduler always gets its own first."""
        node, now = self._node, self._node.now()
        doubted = {
            id_of(entry): entry["order"]["launch"]
            for entry in node.entries()
            if now - self._claimed.get(id_of(entry), (-DOUBT_SECONDS, True))[0] >= DOUBT_SECONDS
        }
        schedulers = {each["leader"]: each["nodes"][each["leader"]]["address"] for each in doubted.values()}
        schedulers.pop(node.host, None)
        answers = node.ask(schedulers, KEPT, Empty())
        for launch, each in doubted.items():
            if (kept := answers.get(each["leader"])) and node.host not in kept["launches"].get(launch, []):
                node.delete(launch)
                self._claimed.pop(launch, None)

    def _blocks(self, launch: str, now: float) -> bool:
        at, blocks = self._claimed.get(launch, (now, False))
        return blocks and now - at < PATIENCE_SECONDS

    def _promised(self, held: list[str], now: float) -> str | None:
        promise = self._promise
        return promise.launch if promise and promise.launch in held and now < promise.until else None
