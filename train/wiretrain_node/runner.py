"""One node's part in a launch: the sync and job_setup, then the processes of each attempt."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from . import programs, workspace, world
from .formats import Order
from .journal import Journal
from .postmortem import STORE_GONE, Trail
from .programs import CHANNELS, Program
from .reports import IDLE_PHASES, Suspect, blame
from .shim import Brief
from .state import NODE_DATA, write_atomically
from .streams import Streams
from .worker import Account

REAP_SECONDS = 10
STORE_LOOK_SECONDS = 2  # Each look has the kernel walk the whole machine's table of sockets.
UNKILLABLE_SECONDS = 20


class Runner:
    def __init__(self, order: Order, secrets: Mapping[str, str], journal: Journal, *, prepared: Path) -> None:
        """The file `prepared` spares a restarted node the sync and job_setup."""
        self.phase = "ready"
        self.attempt: int | None = None
        self.warning: str | None = None
        self._host, self._launch, self._journal = order["host"], order["launch"], journal
        self._prepared, self._procs = prepared, self._launch["nodes"][self._host]["procs"]
        self._account = Account.create(order["user"])
        self._environment = {**order["env"], **secrets}
        self._nodes: world.Nodes = {}
        self._streams = Streams()
        self._kill_at = self._reaped_at = self._looked_at = time.monotonic()
        self._reset()

    def __enter__(self) -> Runner:
        workspace.activate(NODE_DATA, self._launch["name"], self._account)
        if not self._prepared.exists():
            self._start("preparing", steps=programs.preparation(self._launch, trains=bool(self._procs)))
        return self

    def __exit__(self, *_: object) -> None:
        _signal(self._processes(), signal.SIGKILL)  # Any are left only after an error.
        self._streams.close()

    def begin(self, attempt: int, nodes: world.Nodes) -> None:
        self.attempt, self._nodes = attempt, nodes
        services = programs.services(self._launch, nodes, self._host, attempt=attempt)
        steps = programs.training(self._launch, nodes, self._host, attempt=attempt)
        if not self._procs:
            self._start("running", services=services)
        elif self._launch["checkpoint_dir"]:
            self._start("restoring", steps=steps, services=services)
        else:
            self._start("joining", steps=steps, services=services)

    def stop(self, grace: int, *, why: Suspect | None = None, preparation: bool = False) -> None:
        if self.phase in IDLE_PHASES or (self.phase == "preparing" and not preparation):
            return
        if self.phase != "stopping":
            self._why: Suspect | None = why
            self._begin_stopping("ready")
        self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def advance(self, *, wait: float) -> None:
        """Do what is due, after waiting up to `wait` seconds for output."""
        # Before reading, so that a process's last words precede its end.
        ended = {
            name: status for name, child in self._children.items() if (status := child.poll()) is not None
        }
        self._streams.pump(0 if ended and self.phase != "stopping" else wait)
        if self.phase == "stopping":
            self._finish_stopping()
        elif self.phase in IDLE_PHASES:
            return
        elif any(trail.status for trail in self._trails.values()):
            if self.suspect() is None:
                failure = blame(self._host, "a worker was ended by a SIGTERM that wiretrain did not send")
                self._why = Suspect(failure=failure, doubt=0, at=time.monotonic())
            self._begin_stopping("ready")
        elif ended:
            self._ended(*ended.popitem())
        elif self.phase == "restoring" and self._restored is not None:
            self.phase = "joining"
            self._next_step()
        elif self.phase == "joining" and len(self._ranks) == self._procs:
            self.phase = "running"
        elif time.monotonic() - self._reaped_at > REAP_SECONDS:
            self._reaped_at = time.monotonic()
            self._processes()

    def suspect(self) -> Suspect | None:
        """torchrun's own failure counts only if no worker's explains it."""
        workers = (
            self._trails.get(source, Trail()).suspect(host=self._host, name=f"rank {rank}", rank=rank)
            for source, rank in self._ranks.items()
        )
        others = (
            trail.suspect(host=self._host, name="job_setup" if name == "setup" else name, rank=None)
            for name, trail in self._trails.items()
            if name not in self._ranks
        )
        first = min(filter(None, workers), key=lambda s: (s["doubt"], s["at"]), default=None)
        return self._why or first or next(filter(None, others), None)

    def at_store(self) -> bool:
        """Whether this node holds the rendezvous store or a connection to it, or did so a moment ago."""
        if time.monotonic() - self._looked_at > STORE_LOOK_SECONDS:
            self._looked_at, self._at_store = time.monotonic(), self._has_store_socket()
        return self._at_store

    def _has_store_socket(self) -> bool:
        port, alive = f":{self._launch['store_port']:04X}", ("01", "0A")  # Established, or listening.
        rows = (
            line.split()
            for table in Path("/proc/net").glob("tcp*")
            for line in table.read_text().splitlines()[1:]
        )
        return any(row[3] in alive and port in (row[1][-5:], row[2][-5:]) for row in rows)

    def _reset(self) -> None:
        self._steps: list[Program] = []
        self._services: list[str] = []
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._trails: defaultdict[str, Trail] = defaultdict(Trail)
        self._ranks: dict[str, int] = {}
        self._restored: bool | None = None
        self._looked_at, self._at_store = time.monotonic(), False
        self._why = None
        self._after_stop = "ready"

    def _start(self, phase: str, *, steps: Sequence[Program] = (), services: Sequence[Program] = ()) -> None:
        """Steps run one after the other, and services all along."""
        self._reset()
        self.phase, self._steps, self._services = phase, list(steps), [service.name for service in services]
        shutil.rmtree(CHANNELS.root, ignore_errors=True)
        CHANNELS.root.mkdir()
        self._streams.close()
        self._streams, owner = Streams(), (self._account.uid, self._account.gid)
        self._streams.open(CHANNELS.events, self._note, owner=owner)  # First: it tells the workers' ranks.
        workers = [CHANNELS.worker(local_rank) for local_rank in range(self._procs)]
        for source in [*workers, *(program.name for program in (*steps, *services))]:
            self._streams.open(CHANNELS.output(source), partial(self._record, source), owner=owner)
        for service in services:
            self._spawn(service)
        if phase in ("preparing", "joining"):
            self._next_step()

    def _next_step(self) -> None:
        if self.phase == "joining":
            self._brief_workers()
        self._spawn(self._steps.pop(0))

    def _brief_workers(self) -> None:
        launch = self._launch
        if self._restored and not launch["resume_args"] and self.attempt == 1:
            self.warning = (
                f"{launch['checkpoint_dir']} holds a checkpoint, and job_resume_args is not set. "
                "A script that "
                "does not resume by itself will overwrite it."
            )
            self._journal.write("wiretrain", [f"Warning: {self.warning}"])
        brief = Brief(
            command=launch["command"] + (launch["resume_args"] if self._restored else []),
            folder=str(NODE_DATA.current_src),
            first_rank=None if launch["rendezvous"] == "etcd" else self._nodes[self._host]["first_rank"],
            world_size=world.size(self._nodes),
        )
        CHANNELS.brief.write_text(json.dumps(brief))

    def _record(self, source: str, lines: list[str]) -> None:
        if source == "torchrun" and self._workers_succeeded():
            lines = [line for line in lines if not STORE_GONE.search(line)]
        shown = f"rank{self._ranks[source]}" if source in self._ranks else source
        self._trails[source].extend(self._journal.write(shown, lines), time.monotonic())

    def _workers_succeeded(self) -> bool:
        return sum(self._trails[source].status == 0 for source in self._ranks) == self._procs

    def _note(self, lines: list[str]) -> None:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # The job can write to this pipe as well.
                event = json.loads(line)
                if "restored" in event:
                    self._restored = bool(event["restored"])
                elif event["local_rank"] in range(self._procs):
                    source = CHANNELS.worker(event["local_rank"])
                    self._ranks[source] = int(event["rank"])
                    if "status" in event:
                        status, signalled = int(event["status"]), bool(event["signalled"])
                        self._trails[source].end(status, time.monotonic(), signalled=signalled)

    def _spawn(self, program: Program) -> None:
        env = programs.environment(self._environment, self._launch, self.attempt)
        with CHANNELS.output(program.name).open("ab") as output:
            self._children[program.name] = self._account.spawn(
                program.command, env=env, output=output, folder=program.folder
            )

    def _ended(self, name: str, status: int) -> None:
        del self._children[name]
        status = status or int(name in self._services)
        self._trails[name].end(status, time.monotonic())
        if status:
            self._begin_stopping("unfit" if self.phase == "preparing" else "ready")
            return
        if name == "sync":
            manifest = (NODE_DATA.blobs / self._launch["code"]).read_bytes()
            write_atomically(NODE_DATA.synced(self._launch["name"]), manifest, mode=0o644)
        if self._steps:
            self._next_step()
        elif self.phase == "preparing":
            self._prepared.touch()
            self.phase = "ready"
        else:
            self._begin_stopping("finished")

    def _processes(self) -> list[int]:
        return self._account.processes(spare=[child.pid for child in self._children.values()])

    def _begin_stopping(self, then: str) -> None:
        self.phase, self._after_stop = "stopping", then
        self._kill_at = time.monotonic() + self._launch["stop_grace"]
        # torchrun would signal the workers again, then kill them after a grace period of its own.
        for name in self._children.keys() & {"torchrun", *self._services}:
            self._children[name].kill()
        _signal(self._processes(), signal.SIGTERM)

    def _finish_stopping(self) -> None:
        if not (processes := self._processes()):
            for child in self._children.values():
                child.wait()
            self._children.clear()
            self._streams.close()
            self._streams, self.phase = Streams(), self._after_stop
        elif time.monotonic() > self._kill_at + UNKILLABLE_SECONDS:
            failure = blame(self._host, "a process outlives SIGKILL. Look for a stuck GPU or disk.")
            self.phase, self._why = "unfit", Suspect(failure=failure, doubt=0, at=time.monotonic())
        elif time.monotonic() > self._kill_at:
            _signal(processes, signal.SIGKILL)


def _signal(processes: list[int], number: int) -> None:
    for pid in processes:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
