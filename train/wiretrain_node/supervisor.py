"""The node's main process. It keeps the tunnel up and runs launches, with no help from a controller."""

from __future__ import annotations

import logging
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from . import names, probe, programs, protocol, worker
from .collective import Collective
from .formats import JobRecord, Order, is_active
from .job import Job
from .protocol import Message
from .state import NODE_STATE, file_digest, read_document
from .tunnel import Tunnel

log = logging.getLogger(__name__)

IDLE_SECONDS = 2


class Supervisor:
    def __init__(self) -> None:
        self._version = file_digest(NODE_STATE.supervisor)
        self._tunnel = Tunnel(NODE_STATE)
        self._job: Job | None = None
        self._wake = threading.Event()

    def run(self) -> None:
        worker.adopt_orphans()
        programs.unpack()
        self._tunnel.reconcile()
        self._take_order()
        for loop in self._tunnel.loops:
            _keep(loop)
        protocol.serve_mesh(
            {
                "echo": probe.echo,
                "accepts": self._accepts,
                "sightings": self._sightings,
                "report": self._report,
            },
            {"drain": probe.drain, "flood": probe.flood},
        )
        collective = Collective()
        protocol.serve_host(
            NODE_STATE.socket,
            {
                "status": self._status,
                "probe": self._probe,
                "bandwidth": lambda request: probe.bandwidth(request["address"], seconds=request["seconds"]),
                "start_collective": collective.start,
                "finish_collective": collective.finish,
            },
        )
        while True:
            self._wake.clear()
            self._publish_names()
            if self._job is not None and not self._job.ended:
                self._job.run()
            if file_digest(NODE_STATE.supervisor) != self._version:
                # Only between jobs. The tunnel lives outside this process and carries on.
                log.info("supervisor: restarting with new code")
                os.execv(
                    sys.executable, [sys.executable, "-I", "-S", str(NODE_STATE.supervisor), "supervise"]
                )
            if not self._take_order():
                self._wake.wait(IDLE_SECONDS)

    def _take_order(self) -> bool:
        order: Order | None = read_document(NODE_STATE.order)
        if order is None:
            return False
        record = self._job.record if self._job else read_document(NODE_STATE.job)
        if record and (record["launch"] != order["launch"]["id"] or _is_recalled(record, order)):
            record = None
        elif self._job is not None:
            return False
        self._job = Job(order, record, self._tunnel)
        return True

    def _publish_names(self) -> None:
        if self._tunnel.membership is not None:
            with suppress(OSError):  # A full disk; the job will name it.
                names.publish(self._tunnel.membership["table"], {})

    def _accepts(self, request: Message) -> Message:
        return {"accepts": self._tunnel.accepts(request["key"])}

    def _sightings(self, request: Message) -> Message:
        paths = self._tunnel.pathfinder.paths
        return {"sightings": paths.sightings_of(request["of"], time.monotonic()) if paths else {}}

    def _report(self, request: Message) -> Message:
        return self._job.hear(request) if self._job else {"refused": "it has no launch"}

    def _status(self, request: Message) -> Message:
        self._wake.set()  # A module that has written something asks next.
        if request.get("reconcile"):
            self._tunnel.reconcile()
        job = self._job.record if self._job else None
        return {"version": self._version, "tunnel": self._tunnel.status(), "job": job}

    def _probe(self, request: Message) -> Message:
        self._tunnel.reconcile()
        pathfinder = self._tunnel.pathfinder
        if request.get("measure"):
            pathfinder.measure(again=True)
            self._tunnel.reconcile()
        links = probe.probe_links(
            request["addresses"], seconds=request["seconds"], bulk=request.get("bulk", True)
        )
        pathfinder.measure()  # Paths that the probe has waited for.
        shm_bytes = shutil.disk_usage("/dev/shm").free
        return {**self._status({"reconcile": True}), "links": links, "shm_bytes": shm_bytes}


def _is_recalled(record: JobRecord, order: Order) -> bool:
    """A follower that gave up on its leader is handed the launch again."""
    return not is_active(record) and record["issued"] != order["issued"] and order["host"] != record["leader"]


def _keep(loop: Callable[[], None]) -> None:
    """Run a loop that the node cannot do without. If it dies, Docker restarts the node."""

    def guarded() -> None:
        try:
            loop()
        except Exception:
            log.exception("supervisor: a loop failed")
            os._exit(1)

    threading.Thread(target=guarded, daemon=True).start()


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    os.umask(0o022)
    Supervisor().run()
