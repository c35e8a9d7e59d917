"""Runs a Job on the real node: with its clock, its files, and the threads that send heartbeats and polls."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import write_atomically
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    FINAL_STATES,
    JobRecord,
    Order,
    describe,
    run_of,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    HEARTBEAT,
    POLL,
    Refused,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Poll
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA, NODE_STATE

from .control.election import poll_seconds
from .control.job import Job
from .control.verdicts import IDLE_PHASES
from .threads import start_vital
from .transport import calls
from .workers.runner import TICK_SECONDS, Mesh, Runner
from .workers.session import Session
from .workers.standby import Standby

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
RESERVE_BYTES = 1 << 20


class Driver:
    def __init__(self, order: Order, stored: JobRecord | None, mesh: Mesh, standby: Standby) -> None:
        self._launch, self._mesh = order["launch"], mesh
        self._folder = NODE_DATA.launch(self._launch["name"], self._launch["id"])
        self._session = Session(order, self._folder, standby)
        self._runner = Runner(order, self._folder, mesh, self._session)
        self.job = Job(order, stored, self, self._runner)
        self._news, self._order_stamp = threading.Event(), 0
        self._has_let_go = False

    @property
    def launch_id(self) -> str:
        return self._launch["id"]

    @property
    def run_id(self) -> str:
        return run_of(self._launch)

    @property
    def leaders_address(self) -> str:
        return self.job.leaders_address

    def peers(self, service: str) -> Collection[str]:
        nodes = (*self._launch["nodes"].values(), *self.job.record["nodes"].values())
        source = self._launch.get("checkpoint_from") if service == "store" else None
        return [node["address"] for node in nodes] + (
            [source["address"]] if source and source["address"] else []
        )

    def run(self) -> None:
        """Return when the launch has ended and none of its processes is left here."""
        if self.job.ended:
            return
        notifier = self._session.notifier(self.job.record)
        with suppress(OSError):  # If the disk is full already, saving the record will name it.
            write_atomically(NODE_STATE.reserve, os.urandom(RESERVE_BYTES))  # Zeros might be compressed.
        for loop in (self._keep_reporting, self._keep_polling):
            start_vital(loop)
        while not self.job.ended:
            self._step()
            # A leader without a majority may have been replaced, so it keeps its restarts to itself.
            if notifier and (self.job.has_majority or self.job.ended or not self.job.leads):
                notifier.notice(self.job.record, speaks=self.job.leads)
        self._mesh.admit(None)
        self._session.end(stands_by=self.job.record["state"] != "stopped")

    def now(self) -> float:
        return time.monotonic()

    def time_of_day(self) -> float:
        return time.time()

    def out_of_reach(self, seconds: float) -> list[str]:
        return self._mesh.out_of_reach(seconds)

    def save(self, record: JobRecord) -> None:
        log.info("job: %s %s: %s", record["launch"], record["state"], record["detail"])
        if record["state"] in FINAL_STATES and not self._has_let_go:
            self._has_let_go = True  # By a later try, the secrets may be the next launch's.
            NODE_STATE.secrets.delete()
        if record["state"] in FINAL_STATES or "outcome" in record:
            NODE_STATE.reserve.unlink(missing_ok=True)
        for document in (NODE_STATE.job, NODE_DATA.last(self.run_id), self._folder.result):
            document.path.parent.mkdir(parents=True, exist_ok=True)
            document.write(record)

    def _step(self) -> None:
        phase, before = self._runner.phase, self.job.record
        self._read_orders()
        self.job.step()
        record = self.job.record
        if self.job.leads and record.get("stall") != before.get("stall"):
            self._log_stall()
        if record["leader"] != before["leader"]:
            self._session.journal.write(
                "wiretrain", [f"{record['leader']} leads in place of {before['leader']}."]
            )
        if self.job.leads and "lives" in record and record["detail"] != before["detail"]:
            self._session.journal.write("wiretrain", [f"Islands: {record['detail']}."])
        if "lives" in record and record["nodes"] != before["nodes"]:  # An island has been added.
            self._runner.admit(record["nodes"])
        if self._runner.phase != phase or record.get("revision") != before.get("revision"):
            self._news.set()
        if not self.job.is_working:  # Otherwise the step has waited for the workers' output.
            time.sleep(TICK_SECONDS)

    def _read_orders(self) -> None:
        if (stop := NODE_STATE.stop.salvage()) and stop["launch"] == self._launch["id"]:
            self.job.stop(stop)
        if (stamp := NODE_STATE.order.path.stat().st_mtime_ns) != self._order_stamp:
            self._order_stamp = stamp
            if order := NODE_STATE.order.salvage():
                self.job.amend(order)

    def _log_stall(self) -> None:
        if stall := self.job.record.get("stall"):
            lines = [f"Warning: the job has stalled. {describe(stall)}.", *stall["output"].splitlines()]
            if "stall_timeout" not in self._launch:
                lines.append("Nothing is killed for that, as job_stall_timeout is not set.")
            self._session.journal.write("wiretrain", lines)

    def _keep_polling(self) -> None:
        """Each answer counts as it comes, so that a dead host does not hold up an election."""
        pending: dict[str, Future[None]] = {}
        with ThreadPoolExecutor(calls.PARALLEL_CALLS) as pool:
            while not self.job.ended:
                for host in [host for host, poll in pending.items() if poll.done()]:
                    pending.pop(host).result()  # Raises what the poll has raised.
                addresses = self.job.to_poll()
                for host in addresses.keys() - pending.keys():
                    pending[host] = pool.submit(self._poll, host, addresses[host])
                time.sleep(poll_seconds(len(addresses)))

    def _poll(self, host: str, address: str) -> None:
        with suppress(OSError, Refused):
            poll = Poll(run=self.run_id, launch=self.launch_id, number=self._launch["number"])
            self.job.hear_poll(host, calls.ask(address, POLL, poll))

    def _keep_reporting(self) -> None:
        while not self.job.ended:
            self._news.clear()
            heartbeat = self.job.heartbeat()
            try:
                if not self.job.leads:
                    self.job.renew(heartbeat, calls.ask(self.leaders_address, HEARTBEAT, heartbeat))
            except Refused as refusal:
                self.job.refused(str(refusal))
            except OSError:
                pass  # A missed heartbeat matters only once the lease runs out.
            # An idle node is waiting for the next attempt, so it asks more often.
            self._news.wait(HEARTBEAT_SECONDS / (4 if heartbeat["report"]["phase"] in IDLE_PHASES else 1))
