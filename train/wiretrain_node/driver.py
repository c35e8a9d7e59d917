"""Runs a Job on the real node: with its clock, its files, and a thread that sends the heartbeats."""

from __future__ import annotations

import logging
import os
import threading
import time
from contextlib import AbstractContextManager, nullcontext, suppress

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import write_atomically
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    FINAL_STATES,
    JobRecord,
    Order,
    describe,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    CANVASS,
    REPORT,
    TENANCY,
    JobName,
    Refused,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Canvass
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import (
    CONVENE,
    Guidance,
    Presence,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA, NODE_STATE
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import CONVENER_PORT

from .control.job import Job
from .control.verdicts import IDLE_PHASES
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

    def run(self) -> None:
        """Return when the launch has ended and none of its processes is left here."""
        if self.job.ended:
            return
        notifier = self._session.notifier(self.job.record)
        with suppress(OSError):  # If the disk is full already, saving the record will name it.
            write_atomically(NODE_STATE.reserve, os.urandom(RESERVE_BYTES))  # Zeros might be compressed.
        loops = [self._keep_asking if self.job.leads else self._keep_reporting]
        if "islands" in self._launch:  # Any node may come to lead.
            loops = [self._keep_asking, self._keep_reporting, self._keep_canvassing]
        for loop in loops:
            threading.Thread(target=loop, daemon=True).start()
        with self._convening():
            while not self.job.ended:
                self._step()
                if notifier:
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
            NODE_STATE.reserve.unlink(missing_ok=True)
        for document in (NODE_STATE.job, NODE_DATA.last(record["name"]), self._folder.result):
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
        if self._runner.phase != phase:
            self._news.set()
        if not self.job.is_working:  # Otherwise the step has waited for the workers' output.
            time.sleep(TICK_SECONDS)

    def _convening(self) -> AbstractContextManager[None]:
        if "islands" not in self._launch:
            return nullcontext()
        routes = calls.Routes()
        routes.add(CONVENE, self._convene)
        return calls.serving_workers(CONVENER_PORT, routes)

    def _convene(self, presence: Presence) -> Guidance:
        if self.job.leads:
            return self.job.convene(presence)
        return calls.ask(
            self.job.leaders_address, CONVENE, presence, timeout=self._launch["peer_timeout"] / 2
        )

    def _read_orders(self) -> None:
        if (stop := NODE_STATE.stop.salvage()) and stop["launch"] == self._launch["id"]:
            self.job.stop(stop["reason"])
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

    def _keep_asking(self) -> None:
        """A node that does not report may have been given to another launch."""
        while not self.job.ended:
            answers = calls.ask_all(self.job.unheard(), TENANCY, JobName(job=self._launch["name"]))
            for host, tenancy in answers.items():
                self.job.hear_of(host, tenancy)
            time.sleep(HEARTBEAT_SECONDS)

    def _keep_canvassing(self) -> None:
        while not self.job.ended:
            if addresses := self.job.to_canvass():
                self.job.hear_stances(calls.ask_all(addresses, CANVASS, Canvass(launch=self._launch["id"])))
            time.sleep(HEARTBEAT_SECONDS)

    def _keep_reporting(self) -> None:
        while not self.job.ended:
            self._news.clear()
            heartbeat = self.job.heartbeat()
            try:
                if not self.job.leads:
                    self.job.renew(heartbeat, calls.ask(self.job.leaders_address, REPORT, heartbeat))
            except Refused as refusal:
                self.job.refused(str(refusal))
            except OSError:
                pass  # A missed heartbeat matters only once the lease runs out.
            # An idle node is waiting for the next attempt, so it asks more often.
            self._news.wait(HEARTBEAT_SECONDS / (4 if heartbeat["report"]["phase"] in IDLE_PHASES else 1))
