"""One node's part in a launch: the sync, job_setup and torchrun, one after the other."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from . import workspace
from .formats import Order
from .journal import Journal
from .leader import Suspect
from .postmortem import Trail
from .shim import Brief, Channels
from .state import NODE_DATA, NODE_STATE, write_atomically
from .streams import Streams
from .worker import Account

CHANNELS = Channels(Path("/run/wiretrain"))
OWN_PROGRAM = [sys.executable, "-I", "-S", str(NODE_STATE.supervisor)]
# A coordinator hosts the rendezvous without taking part in it.
BARE_STORE = (
    "import signal, sys; from torch.distributed import TCPStore;"
    "store = TCPStore(sys.argv[1], int(sys.argv[2]), is_master=True, wait_for_workers=False); signal.pause()"
)
REAP_SECONDS = 10


class Runner:
    def __init__(self, order: Order, secrets: Mapping[str, str], journal: Journal) -> None:
        self.phase = "preparing"
        self._order, self._launch, self._journal = order, order["launch"], journal
        self._node = self._launch["nodes"][order["host"]]
        first = self._node["first_rank"]
        self._ranks = {f"rank{rank}": rank for rank in range(first, first + self._node["procs"])}
        self._account = Account.create(order["user"])
        self._environment = {**order["env"], **secrets}
        self._trails: defaultdict[str, Trail] = defaultdict(Trail)
        self._started: set[int] = set()
        self._kill_at: float | None = None
        self._reaped_at = time.monotonic()
        self._step = "sync"

        workspace.activate(NODE_DATA, self._launch["name"], self._account)
        self._streams = self._open_channels()
        self._process = self._spawn([*OWN_PROGRAM, "sync", self._launch["name"], self._launch["code"]])

    def advance(self, *, go: bool, stop: bool, wait: float) -> None:
        """Do what is due, after waiting up to `wait` seconds for output."""
        status = self._process.poll()  # Before reading, so that a process's last words precede its end.
        self._streams.pump(wait if status is None or self.phase == "ready" or self._kill_at else 0)
        if self._kill_at is not None:
            self._finish_stopping(self._kill_at)
        elif stop or any(trail.status for trail in self._trails.values()):
            self._begin_stopping()
        elif self.phase == "ready":
            if go:
                self._start_torchrun()
        elif status is not None:
            self._step_ended(status)
        elif self.phase == "joining" and len(self._started) == self._node["procs"]:
            self.phase = "running"
        elif time.monotonic() - self._reaped_at > REAP_SECONDS:
            self._reaped_at = time.monotonic()
            self._account.processes(spare=self._process.pid)

    def suspect(self) -> Suspect | None:
        """torchrun's own failure counts only if no worker's explains it."""
        host = self._order["host"]
        suspects = [
            self._trails[source].suspect(host=host, name=f"rank {rank}", rank=rank)
            for source, rank in self._ranks.items()
        ]
        name = "job_setup" if self._step == "setup" else self._step
        first = min(filter(None, suspects), key=lambda s: (s["doubt"], s["at"]), default=None)
        return first or self._trails[self._step].suspect(host=host, name=name, rank=None)

    def at_store(self) -> bool:
        """Whether this node holds the rendezvous store or a connection to it."""
        port, alive = f":{self._launch['store_port']:04X}", ("01", "0A")  # Established, or listening.
        rows = (
            line.split()
            for table in Path("/proc/net").glob("tcp*")
            for line in table.read_text().splitlines()[1:]
        )
        return any(row[3] in alive and port in (row[1][-5:], row[2][-5:]) for row in rows)

    def _open_channels(self) -> Streams:
        shutil.rmtree(CHANNELS.root, ignore_errors=True)
        CHANNELS.root.mkdir()
        brief = Brief(
            command=self._launch["command"],
            folder=str(NODE_DATA.current_src),
            first_rank=self._node["first_rank"],
            world_size=self._launch["world_size"],
        )
        CHANNELS.brief.write_text(json.dumps(brief))
        streams, owner = Streams(), (self._account.uid, self._account.gid)
        for source in ("sync", "setup", "torchrun", *self._ranks):
            streams.open(CHANNELS.output(source), partial(self._record, source), owner=owner)
        streams.open(CHANNELS.events, self._note, owner=owner)
        return streams

    def _record(self, source: str, lines: list[str]) -> None:
        self._trails[source].extend(self._journal.write(source, lines), time.monotonic())

    def _note(self, lines: list[str]) -> None:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # The job can write to this pipe as well.
                event = json.loads(line)
                rank = self._ranks[f"rank{event['rank']}"]
                self._started.add(rank)
                if "status" in event:
                    status, signalled = int(event["status"]), bool(event["signalled"])
                    self._trails[f"rank{rank}"].end(status, time.monotonic(), signalled=signalled)

    def _spawn(self, command: list[str], folder: Path = Path("/")) -> subprocess.Popen[bytes]:
        with CHANNELS.output(self._step).open("ab") as output:
            return self._account.spawn(command, env=self._environment, output=output, folder=folder)

    def _step_ended(self, status: int) -> None:
        self._trails[self._step].end(status, time.monotonic())
        if status or self._step == "torchrun":
            self._begin_stopping()
            return
        if self._step == "sync":
            manifest = (NODE_DATA.blobs / self._launch["code"]).read_bytes()
            write_atomically(NODE_DATA.synced(self._launch["name"]), manifest, mode=0o644)
            if self._launch["setup"] and self._node["procs"]:
                self._step = "setup"
                self._process = self._spawn(["/bin/sh", "-c", self._launch["setup"]], NODE_DATA.current_src)
                return
        self.phase = "ready"

    def _start_torchrun(self) -> None:
        self._step, self.phase = "torchrun", "joining"
        if self._node["procs"]:
            shim = ["--no-python", *OWN_PROGRAM, "shim", str(CHANNELS.root)]
            arguments = ["-m", "torch.distributed.run", *self._order["torchrun"], *shim]
        else:
            arguments = ["-c", BARE_STORE, self._node["address"], str(self._launch["store_port"])]
        self._process = self._spawn([sys.executable, *arguments])

    def _begin_stopping(self) -> None:
        self._kill_at = time.monotonic() + self._launch["stop_grace"]
        processes = self._account.processes(spare=self._process.pid)
        if self._step == "torchrun":
            # torchrun would signal the workers again, then kill them after a grace period of its own.
            processes = [pid for pid in processes if pid != self._process.pid]
            self._process.kill()
        _signal(processes, signal.SIGTERM)

    def _finish_stopping(self, kill_at: float) -> None:
        processes = self._account.processes(spare=self._process.pid)
        if not processes:
            self._process.wait()
            self._streams.close()
            self.phase = "done"
        elif time.monotonic() > kill_at:
            _signal(processes, signal.SIGKILL)


def _signal(processes: list[int], number: int) -> None:
    for pid in processes:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
