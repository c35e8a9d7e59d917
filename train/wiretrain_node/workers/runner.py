"""One node's part in a launch: the sync and job_setup, then the processes of each attempt."""

from __future__ import annotations

import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Protocol

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import dataset_store, world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.activity import Activity, Pace
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError, listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    Launch,
    Order,
    blame,
    describe_restart,
    run_of,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reasons import Reason
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Phase, Suspect, Verdict
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import (
    NODE_DATA,
    LaunchDir,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import (
    CHANNELS,
    MIRROR_FINISHES,
    MIRROR_IS_CUT_SHORT,
    MIRROR_IS_WARNED,
    MIRROR_QUITS,
    Brief,
    Event,
)

from ..control.follower import Halt
from ..control.job import PAUSE_SECONDS
from ..control.verdicts import IDLE_PHASES
from ..health import stalls
from ..health.postmortem import HIDDEN_CRASH, REACTION
from . import commands, journal, remarks, usage, workspace
from .commands import COMMAND, GPU_CHECK, MIRROR, TORCHRUN, Program
from .session import Session
from .sockets import carried, has_socket
from .streams import Streams
from .transcript import Transcript

TICK_SECONDS = 0.1
REAP_SECONDS = 10
LONGEST_MEASURE_SECONDS = 5
STORE_LOOK_SECONDS = 2  # Each look has the kernel walk the whole machine's table of sockets.
UNKILLABLE_SECONDS = 20
STANDBY_AFTER_SECONDS = 10  # Or after the first step, so that loading does not slow the attempt's own start.


class Mesh(Protocol):
    """All that a launch needs of the tunnel."""

    def out_of_reach(self, seconds: float) -> list[str]: ...

    def admit(self, addresses: list[str] | None) -> None: ...

    def publish_names(self, nodes: world.Nodes) -> None: ...


class Runner:
    def __init__(self, order: Order, folder: LaunchDir, mesh: Mesh, session: Session) -> None:
        self.phase: Phase = "ready"
        self._order, self._folder, self._mesh = order, folder, mesh
        self._host, self._launch = order["host"], order["launch"]
        self._run, self._seat = run_of(self._launch), self._launch["nodes"][self._host]
        self.start: str | None = None
        self._missed_file = cache(partial(workspace.missed_file, NODE_DATA, self._launch))
        self._session, self._account, self._journal = session, session.account, session.journal
        self._notes = remarks.Notes(self._journal)
        self._attempt: int | None = None
        self._nodes: world.Nodes = {}
        self._streams, self._standby_at = Streams(), math.inf
        self._kill_at = self._reaped_at = self._looked_at = self._measured_at = time.monotonic()
        self._may_restart = (
            self._launch["max_restarts"] or self._launch["min_nodes"] or "islands" in self._launch
        )
        self._reset()

    @property
    def notes(self) -> list[str] | None:
        return self._notes.current

    @property
    def warning(self) -> str | None:
        return self._notes.warning

    def prepare(self) -> None:
        launch = self._launch
        journal.prune(NODE_DATA, limit=launch["log_limit"])
        self._folder.root.mkdir(parents=True, exist_ok=True)
        self._folder.launch.write(launch)
        if not self._session.has_secrets:
            raise WiretrainError("its secrets are gone. Run the job again.")
        for remark in launch.get("remarks", []):
            self._notes.remark(remark, remark)
        if (lacking := dataset_store.show_all(NODE_DATA, launch.get("datasets", {}))) and self._seat["procs"]:
            self._notes.remark("datasets", remarks.LACKS_DATASETS.format(listed(lacking)))
        sync = workspace.enter(NODE_DATA, launch, self._account)
        steps = commands.preparation(self._order, sync, again=self._folder.prepared.exists())
        self._start("preparing", steps=steps)

    def close(self) -> None:
        if self.phase not in IDLE_PHASES:  # Only after an error.
            _signal(self._processes(), signal.SIGKILL)
        self._streams.close()

    def begin(self, verdict: Verdict) -> None:
        attempt, nodes, env = verdict["attempt"], verdict["nodes"], {}
        leader = verdict["office"]["leader"] if "office" in verdict else self._launch["leader"]
        # torchrun's rendezvous is on the current leader's node.
        order: Order = {**self._order, "launch": {**self._launch, "leader": leader}}
        self._journal.write("wiretrain", list(map(describe_restart, verdict["restarts"][-1:])))
        self._mesh.publish_names(nodes)
        self.admit(nodes)
        is_on_loopback = world.is_on_loopback(order["env"])
        if "islands" in self._launch:
            env = commands.island_environment(self._launch, verdict, self._host)
        if "islands" in self._launch or is_on_loopback:
            order = {**order, "launch": world.as_island(self._launch, self._host)}
            nodes = order["launch"]["nodes"]
        self._attempt, self._nodes, self._seat = attempt, nodes, nodes[self._host]
        workspace.activate(NODE_DATA, self._run, self._account)
        services = commands.services(
            order["launch"], nodes, self._host, attempt=attempt, everyone=verdict["nodes"]
        )
        steps = commands.training(
            order, world.on_loopback(nodes) if is_on_loopback else nodes, attempt=attempt
        )
        steps = [step._replace(env={**step.env, **env}) for step in steps]
        if not self._seat["procs"]:
            self._start("running", services=services)
        elif self._launch["checkpoint_dir"]:
            self._start("restoring", steps=steps, services=services)
        else:
            self._start("joining", steps=steps, services=services)

    def admit(self, nodes: world.Nodes) -> None:
        if self._launch.get("apart") and nodes:
            self._mesh.admit([node["address"] for node in nodes.values()])

    def halt(self, halt: Halt) -> None:
        if self.phase in IDLE_PHASES or (self.phase == "preparing" and not halt.for_good):
            return
        if self.phase != "stopping":
            self._why: Suspect | None = halt.why
            # The last save is worth copying only if no attempt follows, which would restore it anyway.
            copies = halt.for_good and not halt.why and self._is_in_reach()
            self._begin_stopping("unfit" if self.phase == "preparing" else "ready", copies=copies)
        self._kill_at = min(self._kill_at, time.monotonic() + halt.grace)

    def advance(self) -> None:
        """Do what is due, after waiting up to one tick for output."""
        # Poll first and read second, so that a process's output has been read when its end is handled.
        ended = {
            name: status for name, child in self._children.items() if (status := child.poll()) is not None
        }
        self._streams.pump(0 if ended and self.phase != "stopping" else TICK_SECONDS)
        self._journal.publish_bars()
        self._measure()
        if self.phase == "running" and ("stepped" in self._told.seen or time.monotonic() > self._standby_at):
            self._stand_by()
        if self.phase == "stopping":
            self._finish_stopping()
        elif self.phase in IDLE_PHASES:
            return
        elif self._told.problem:  # Without waiting for a status, which the user's script may ignore.
            self._blame(*self._told.problem)
            self._begin_stopping("unfit" if self._told.is_unfit else "ready")
        elif any(trail.status for trail in self._told.trails.values()):
            if self.suspect() is None:
                self._blame("killed", "a worker was ended by a SIGTERM that wiretrain did not send")
            self._begin_stopping("ready")
        elif ended:
            self._ended(*ended.popitem())
        elif self.phase == "restoring" and self._told.restored is not None:
            self.phase = "joining"
            self._next_step()
        elif self.phase == "joining" and (
            len(self._told.ranks) == self._seat["procs"] or COMMAND in self._children
        ):
            self.phase, self._standby_at = "running", time.monotonic() + STANDBY_AFTER_SECONDS
        elif self.phase == "running" and not self._weigh_evidence(has_ended=False):
            self._begin_stopping("ready")
        elif time.monotonic() - self._reaped_at > REAP_SECONDS:
            self._reaped_at = time.monotonic()
            self._processes()

    def suspect(self) -> Suspect | None:
        suspect = self._why or self._told.suspect(self._host)
        if suspect and (missed := self._missed_file(suspect["failure"]["output"])):
            return {**suspect, "failure": {**suspect["failure"], "missed": missed}}
        return suspect

    def activity(self) -> Activity:
        has_trained = self.phase in ("stopping", "finished") and self._after_stop == "finished"
        activity = self._told.monitor.activity(time.monotonic(), has_trained=has_trained)
        if self.phase in IDLE_PHASES:
            activity["workers"] = []
        if self._told.in_step is not None:
            return {**activity, "in_step": self._told.in_step, "term": self._told.term}
        return activity

    def pace(self) -> Pace | None:
        return self._told.monitor.pace()

    def at_store(self) -> bool:
        """Whether this node holds the rendezvous store or a connection to it, or did so a moment ago."""
        if time.monotonic() - self._looked_at > STORE_LOOK_SECONDS:
            self._looked_at, self._at_store = time.monotonic(), has_socket(self._launch["store_port"])
        return self._at_store

    def _reset(self) -> None:
        self._steps: list[Program] = []
        self._services: list[str] = []
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._told = Transcript(self._seat, self._journal, self._notes, takes_notes=self.phase == "preparing")
        self._mirror_signal: int | None = None  # For when the other processes have gone.
        self._looked_at, self._at_store = time.monotonic(), False
        self._stands_by = False
        self._why = None
        self._after_stop: Phase = "ready"

    def _start(
        self, phase: Phase, *, steps: Sequence[Program] = (), services: Sequence[Program] = ()
    ) -> None:
        """Steps run one after the other, and services all along."""
        self.phase = phase
        self._reset()
        self._steps, self._services = list(steps), [service.name for service in services]
        shutil.rmtree(CHANNELS.root, ignore_errors=True)
        CHANNELS.root.mkdir()
        self._account.own(CHANNELS.outcomes)
        self._streams.close()
        self._streams, owner = Streams(self._journal.secrets), (self._account.uid, self._account.gid)
        self._streams.open(CHANNELS.events, self._told.hear, owner=owner)  # First: it tells the ranks.
        self._streams.open(CHANNELS.dumps, self._told.monitor.hear_dump, owner=owner)
        workers = [CHANNELS.worker(local_rank) for local_rank in range(self._seat["procs"])]
        for source in [*workers, *(program.name for program in (*steps, *services))]:
            sink, bars = partial(self._told.record, source), partial(self._told.redraw, source)
            self._streams.open(CHANNELS.output(source), sink, owner=owner, bars=bars)
        for service in services:
            self._spawn(service)
        if phase in ("preparing", "joining"):
            self._next_step()

    def _next_step(self) -> None:
        if self.phase == "joining":
            self._brief_workers()
        self._spawn(self._steps.pop(0))

    def _brief_workers(self) -> None:
        launch, resumes = self._launch, bool(self._told.restored and self._told.restored["restored"])
        if self._told.restored:
            self.start = _describe_start(self._told.restored, launch)
            self._journal.write("wiretrain", [self.start])
        if resumes and not launch["resume_args"] and self._attempt == 1:
            self._notes.warn(
                f"{launch['checkpoint_dir']} holds a checkpoint, and job_resume_args is not set. "
                "A script that does not resume by itself will overwrite it."
            )
        save = self._told.restored.get("save", "") if self._told.restored else ""
        resume_args = [each.replace("{checkpoint}", save) for each in launch["resume_args"]]
        brief = Brief(
            command=launch["command"] + (resume_args if resumes else []),
            folder=str(NODE_DATA.current_src),
            first_rank=None if launch["rendezvous"] == "etcd" else self._nodes[self._host]["first_rank"],
            world_size=world.size(self._nodes),
            resumes=resumes,
            checkpoint_dir=launch["checkpoint_dir"],
        )
        if "shell" in launch:
            brief["command"] = ["/bin/sh", "-c", launch["shell"], "job_command", *brief["command"]]
        CHANNELS.brief.write(brief)

    def _measure(self) -> None:
        now, monitor = time.monotonic(), self._told.monitor
        period = max(1, min(LONGEST_MEASURE_SECONDS, stalls.warning_seconds(self._launch) / 10))
        if self.phase in IDLE_PHASES or now - self._measured_at < period:
            return
        if now - self._measured_at > period + PAUSE_SECONDS:
            monitor.note_pause(now)
        self._measured_at = now
        if monitor.is_moving(period + 1, now):
            return
        # Beside the training, the work of the mirror and the rendezvous is no sign that it is getting on.
        helpers = [child.pid for name, child in self._children.items() if name in (TORCHRUN, *self._services)]
        aside = {*helpers, *self._told.launchers} if self.phase == "running" else set()
        pids = [pid for pid in self._processes() if pid not in aside]
        traffic = carried(self._account.uid, but=world.store_ports(self._launch))
        monitor.measure(usage.of_processes(pids, self._account), traffic, now)
        _signal(filter(None, [monitor.next_dump(now)]), signal.SIGURG)

    def _stand_by(self) -> None:
        if self._may_restart and not self._stands_by:
            self._stands_by = True
            self._session.stand_by()

    def _spawn(self, program: Program) -> None:
        self._children[program.name] = self._session.spawn(program, self._attempt)

    def _ended(self, name: str, status: int) -> None:
        del self._children[name]
        status = status or int(name in self._services)
        if not status and name == COMMAND and CHANNELS.has_crash():
            status, self._told.trails[name].ending = 1, HIDDEN_CRASH
        self._told.end(name, status)
        if name == MIRROR and self._told.failed_on and self._told.failed_on in self._nodes:
            failure = blame(self._told.failed_on, "unfit", "the checkpoint cannot be restored")
            failure["output"] = "\n".join(self._told.trails[name].lines)
            self._why = Suspect(failure=failure, doubt=REACTION, at=time.monotonic())
        if status:
            self._begin_stopping("unfit" if self.phase == "preparing" or name == GPU_CHECK else "ready")
            return
        if name == "sync":
            workspace.end_sync(NODE_DATA, self._run, self._launch["code"])
            if not self._launch["setup"]:
                self._session.stand_by()
        if name == "setup" and (version := workspace.own_torch(NODE_DATA, self._run)):
            self._notes.remark(
                "torch", f"job_setup has installed torch {version}, which takes the place of the image's."
            )
        if self._steps:
            self._next_step()
        elif self.phase == "preparing":
            self._folder.prepared.touch()
            (NODE_DATA.seeds / self._launch["id"]).unlink(missing_ok=True)
            self.phase = "ready"
            self._session.stand_by()
        elif self._weigh_evidence(has_ended=True):
            self._begin_stopping("finished", copies=True)
        else:
            self._begin_stopping("ready")

    def _weigh_evidence(self, *, has_ended: bool) -> bool:
        """Remark on what the workers have done, and return whether the attempt may go on or succeed."""
        found = remarks.judge(self._told.seen, self._nodes, self._order["env"], has_ended=has_ended)
        for topic, remark in found.remarks.items():
            self._notes.remark(topic, remark)
        if found.refusal:
            self._journal.write("wiretrain", [found.refusal])
            self._blame("refused", found.refusal)
        return not found.refusal

    def _blame(self, reason: Reason, message: str) -> None:
        self._why = Suspect(failure=blame(self._host, reason, message), doubt=0, at=time.monotonic())

    def _processes(self) -> list[int]:
        return self._account.processes(spare=[child.pid for child in self._children.values()])

    def _is_in_reach(self) -> bool:
        return self._nodes.keys().isdisjoint(self._mesh.out_of_reach(0))

    def _begin_stopping(self, then: Phase, *, copies: bool = False) -> None:
        """With `copies`, the mirror stays until it has copied the last save."""
        self.phase, self._after_stop = "stopping", then
        self._kill_at = time.monotonic() + self._launch["stop_grace"]
        if self._told.restored and MIRROR in self._children:
            _signal([self._children[MIRROR].pid], MIRROR_IS_WARNED)
            self._mirror_signal = MIRROR_QUITS
        if copies and self._mirror_signal:
            is_result = then == "finished" and (self._told.in_step or "islands" not in self._launch)
            self._mirror_signal = MIRROR_FINISHES if is_result else MIRROR_IS_CUT_SHORT
            if self._told.term:
                CHANNELS.term.write_text(str(self._told.term))
        own = {name: self._children[name] for name in self._children.keys() & {TORCHRUN, *self._services}}
        others = set(self._processes()) - {child.pid for child in own.values()}
        _signal(others - self._told.launchers, signal.SIGTERM)
        # torchrun would signal the workers again, then kill them after a grace period of its own.
        _signal(others & self._told.launchers, signal.SIGKILL)
        for name, child in own.items():
            if name != MIRROR or self._mirror_signal is None:
                child.kill()

    def _finish_stopping(self) -> None:
        processes = self._processes()
        if self._mirror_signal is not None and processes == [self._children[MIRROR].pid]:
            _signal(processes, self._mirror_signal)
            if self._mirror_signal == MIRROR_FINISHES:
                self._kill_at = math.inf  # Only a halt cuts this copy short.
            self._mirror_signal = None
        elif not processes:
            for child in self._children.values():
                child.wait()
            self._children.clear()
            self._streams.close()
            self._streams, self.phase = Streams(), self._after_stop
            if self.phase == "ready" and self._may_restart:  # The failure may have taken the last one along.
                self._session.stand_by()
        elif time.monotonic() > self._kill_at + UNKILLABLE_SECONDS:
            self.phase = "unfit"
            self._blame("unfit", "a process outlives SIGKILL. Look for a stuck GPU or disk.")
        elif time.monotonic() > self._kill_at:
            self._kill(processes)

    def _kill(self, processes: list[int]) -> None:
        mirror = self._children.get(MIRROR)
        if mirror and self._mirror_signal == MIRROR_FINISHES:  # It has yet to copy the last save.
            processes = [pid for pid in processes if pid != mirror.pid]
        _signal(processes, signal.SIGKILL)


def _describe_start(restored: Event, launch: Launch) -> str:
    if restored["restored"]:
        return f"Resuming from the checkpoint in {launch['checkpoint_dir']}: {restored.get('newest')}."
    return f"Starting without a checkpoint: no node holds one in {launch['checkpoint_dir']}."


def _signal(processes: Iterable[int], number: int) -> None:
    for pid in processes:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
