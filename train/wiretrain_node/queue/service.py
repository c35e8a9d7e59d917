"""The queue on the real node: its files, its calls, and the loop that advances it."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import queue_entries
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    JobRecord,
    Launch,
    Order,
    is_active,
    run_of,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import A, Call, Q
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.queue_entries import (
    BEGIN,
    CLAIM,
    KEPT,
    QueueEntry,
    Tenant,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA, NODE_STATE

from ..transport import calls
from .holder import Holder
from .scheduler import Scheduler

log = logging.getLogger(__name__)

STEP_SECONDS = 1
SUCCESSOR_SECONDS = 60  # A job that was stopped for another leaves its hosts to that one.


class Mesh(Protocol):
    @property
    def host(self) -> str: ...


class Queue:
    def __init__(self, mesh: Mesh, record: Callable[[], JobRecord | None], wake: Callable[[], None]) -> None:
        """`record` gives the node's last launch, and `wake` has the supervisor look for a new order."""
        self._mesh, self._record, self._wake = mesh, record, wake
        self._holder, self.scheduler = Holder(self), Scheduler(self)
        self._answering = threading.Lock()

    def add_routes(self, routes: calls.Routes) -> None:
        routes.add(CLAIM, self._in_turn(self._holder.offer))
        routes.add(BEGIN, self._in_turn(self._holder.begin))
        routes.add(KEPT, self.scheduler.kept)

    def loop(self) -> None:
        while True:
            try:
                self.scheduler.step()
                self._holder.tidy()
            except (OSError, WiretrainError) as error:  # Such as a full disk. The entries stay.
                log.error("queue: %s", error)
            time.sleep(STEP_SECONDS)

    @property
    def host(self) -> str:
        return self._mesh.host

    def now(self) -> float:
        return time.monotonic()

    def entries(self) -> list[QueueEntry]:
        return queue_entries.held(NODE_STATE)

    def update(self, entry: QueueEntry) -> bool:
        with queue_entries.locked(NODE_STATE):
            if is_held := (
                place := queue_entries.place(NODE_STATE, queue_entries.id_of(entry))
            ).path.exists():
                place.write(entry)
        return is_held

    def delete(self, launch: str) -> None:
        queue_entries.place(NODE_STATE, launch).delete()

    def tenant(self) -> Tenant | None:
        order, record = NODE_STATE.order.salvage(), self._record()
        if order and (record is None or record["launch"] != order["launch"]["id"] or is_active(record)):
            launch = order["launch"]
            return Tenant(
                name=launch["name"], launch=launch["id"], run=run_of(launch), identity=launch["identity"]
            )
        is_replaced = record and record.get("reason") == "replaced"
        if record and is_replaced and abs(time.time() - (record["ended_at"] or 0)) < SUCCESSOR_SECONDS:
            return Tenant(name="", launch="", run="", identity="")
        return None

    def has_begun(self, launch: Launch) -> bool:
        order = NODE_STATE.order.salvage()
        is_current = order is not None and order["launch"]["id"] == launch["id"]
        return is_current or NODE_DATA.launch(launch["name"], launch["id"]).root.exists()

    def start(self, order: Order, secrets: dict[str, str]) -> bool:
        with queue_entries.locked(NODE_STATE):
            if self.tenant() or not queue_entries.place(NODE_STATE, order["launch"]["id"]).path.exists():
                return False
            NODE_STATE.stop.delete()
            NODE_STATE.secrets.write({"secrets": secrets})
            NODE_STATE.order.write(order)
        self._wake()
        return True

    def members(self) -> dict[str, str]:
        members = NODE_STATE.members.require()["table"]["members"]
        return {host: member["address"] for host, member in members.items()}

    def ask(self, addresses: Mapping[str, str], call: Call[Q, A], request: Q) -> dict[str, A]:
        return calls.ask_all(addresses, call, request)

    def _in_turn(self, handler: Callable[[Q], A]) -> Callable[[Q], A]:
        def answer(request: Q) -> A:
            with self._answering:
                return handler(request)

        return answer
