"""The node's main process. It keeps the tunnel up and runs launches, with no help from a controller."""

from __future__ import annotations

import logging
import os
import shutil
import signal
import sys
import threading
from contextlib import suppress

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import dataset_store, pods
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import file_digest
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    JobRecord,
    Order,
    describe_job,
    is_active,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    ACCEPTS,
    BANDWIDTH,
    DRAIN,
    ECHO,
    FINISH_COLLECTIVE,
    FLOOD,
    HEARTBEAT,
    HOLDING,
    INQUIRE,
    POLL,
    PROBE,
    READMIT,
    SIGHTINGS,
    START_COLLECTIVE,
    STATUS,
    Empty,
    Hosts,
    ProbeRequest,
    Refused,
    Status,
    StatusRequest,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Poll, PollAnswer
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import SYNC
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA, NODE_STATE

from .checkpoints import handover
from .control.job import Job
from .driver import Driver
from .mesh import probe
from .mesh.network import Network
from .queue.service import Queue
from .threads import start_vital
from .transport import calls, ssh
from .transport.dial import GATEWAY, local_address
from .transport.gateway import Gateway
from .workers import environment, notifier
from .workers.account import adopt_orphans, allow_many_files
from .workers.collective import Collective
from .workers.standby import Standby

log = logging.getLogger(__name__)

IDLE_SECONDS = 2


class Supervisor:
    def __init__(self) -> None:
        self._version = file_digest(NODE_STATE.supervisor)
        self._network = Network(NODE_STATE)
        self._driver: Driver | None = None
        self._tidied_after: Driver | None = None
        self._standby = Standby()
        self._wake = threading.Event()
        self._queue = Queue(self._network, lambda: self._record, self._wake.set)

    def run(self) -> None:
        adopt_orphans()
        allow_many_files()
        environment.unpack()
        ssh.prepare()
        self._network.reconcile()
        self._take_order()
        for loop in (*self._network.loops, self._queue.loop):
            start_vital(loop)
        self._serve()
        while True:
            self._wake.clear()
            with suppress(OSError):  # A full disk; the job will name it.
                self._network.publish_names({})
            if self._driver is not None:
                self._driver.run()
                self._driver.job.save_again()
            self._standby.expire()
            if file_digest(NODE_STATE.supervisor) != self._version and not notifier.is_busy():
                self._standby.dismiss()
                # Only between jobs. The tunnel lives outside this process and carries on.
                log.info("supervisor: restarting with new code")
                os.execv(
                    sys.executable, [sys.executable, "-I", "-S", str(NODE_STATE.supervisor), "supervise"]
                )
            if not self._take_order():
                self._show_current_datasets()
                self._wake.wait(IDLE_SECONDS)

    @property
    def _record(self) -> JobRecord | None:
        return self._driver.job.record if self._driver else None

    def _job(self) -> Job:
        if self._driver is None:
            raise Refused("it has no launch")
        return self._driver.job

    def _tenant(self) -> Driver:
        if self._driver is None or self._driver.job.ended:
            raise Refused("it runs no job")
        return self._driver

    def _serve(self) -> None:
        for_peers, for_programs, rounds = self._routes_for_peers(), calls.Routes(), calls.Routes()
        rounds.add(SYNC, lambda request: self._job().sync(request))
        gateway = Gateway(self._tenant, store=handover.store, rounds=rounds)
        gateway.add_routes(for_programs=for_programs, for_peers=for_peers)
        if not self._network.is_pod:
            calls.Server(for_peers)
        calls.Server(for_peers, str(pods.SUPERVISOR_SOCKET))
        pods.SUPERVISOR_SOCKET.chmod(0o666)  # Its folder decides who may.
        calls.Server(for_programs, local_address(GATEWAY))
        NODE_STATE.socket.unlink(missing_ok=True)
        calls.Server(self._routes_for_host(), str(NODE_STATE.socket))

    def _routes_for_peers(self) -> calls.Routes:
        routes = calls.Routes()
        routes.add(ECHO, probe.echo)
        routes.add(ACCEPTS, self._network.accepts)
        routes.add(SIGHTINGS, self._network.sightings)
        routes.add(HEARTBEAT, lambda heartbeat: self._job().answer(heartbeat))
        routes.add(POLL, self._poll)
        routes.add(HOLDING, lambda request: handover.holding(request, self._network.host))
        routes.add_stream(DRAIN, probe.drain)
        routes.add_stream(FLOOD, probe.flood)
        self._queue.add_routes(routes)
        return routes

    def _routes_for_host(self) -> calls.Routes:
        routes, collective = calls.Routes(), Collective()
        routes.add(STATUS, self._status)
        routes.add(INQUIRE, handover.inquire)
        routes.add(READMIT, self._readmit)
        routes.add(PROBE, self._probe)
        routes.add(BANDWIDTH, probe.bandwidth)
        routes.add(START_COLLECTIVE, collective.start)
        routes.add(FINISH_COLLECTIVE, collective.finish)
        return routes

    def _show_current_datasets(self) -> None:
        """For `wiretrain exec`, once a job that has kept an earlier version has ended."""
        if self._driver and self._driver is not self._tidied_after:
            self._tidied_after = self._driver
            with suppress(OSError, WiretrainError):  # The next launch tries again, and names the cause.
                dataset_store.show_all(NODE_DATA, {})

    def _take_order(self) -> bool:
        """Return whether there is a new launch to run."""
        if (order := NODE_STATE.order.salvage()) is None:
            return False
        record = self._driver.job.record if self._driver else _stored_record(order)
        if record and (record["launch"] != order["launch"]["id"] or _is_recalled(record, order)):
            record = None
        elif self._driver is not None:
            return False
        self._driver = Driver(order, record, self._network, self._standby)
        return True

    def _poll(self, poll: Poll) -> PollAnswer:
        """A node that has gone on to another launch answers from its disk."""
        driver, run = self._driver, handover.checked(poll["run"])
        if driver and driver.launch_id == poll["launch"]:
            return driver.job.answer_poll()
        answer, last = PollAnswer(), NODE_DATA.last(run).salvage()
        if (
            ended := NODE_DATA.launch(run, handover.checked(poll["launch"])).result.salvage()
        ) and not is_active(ended):
            answer["ended"] = ended
        if last and last["number"] > poll["number"]:
            answer["successor"] = last["launch"]
        if driver and not driver.job.ended:
            answer["taken_by"] = describe_job(driver.job.record)
        return answer

    def _readmit(self, request: Hosts) -> Empty:
        self._job().readmit(request["hosts"])
        return {}

    def _status(self, request: StatusRequest) -> Status:
        self._wake.set()  # A module asks for the status after each write, so there may be a new order.
        if request.get("reconcile"):
            self._network.reconcile()
        record = self._driver.job.live_record if self._driver else None
        status = Status(version=self._version, tunnel=self._network.status(), job=record)
        if activity := self._driver and self._driver.job.activity:
            status["activity"] = activity
        if standings := self._queue.scheduler.standings:
            status["queue"] = standings
        return status

    def _probe(self, request: ProbeRequest) -> Status:
        links = self._network.probe(request)
        shm_bytes = shutil.disk_usage("/dev/shm").free
        return {**self._status({"reconcile": True}), "links": links, "shm_bytes": shm_bytes}


def _stored_record(order: Order) -> JobRecord | None:
    """The launch's own folder has a second copy."""
    launch = order["launch"]
    return NODE_STATE.job.salvage() or NODE_DATA.launch(launch["name"], launch["id"]).result.salvage()


def _is_recalled(record: JobRecord, order: Order) -> bool:
    """Whether this node has ended its part in the launch, and a later run has ordered it to join again."""
    follows = order["host"] != order["launch"]["leader"]
    return follows and not is_active(record) and record["issued"] != order["issued"]


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    os.umask(0o022)
    Supervisor().run()
