"""A stand-in for the Runner. Its workers take their whole grace period to stop, now and then."""

import math

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import blame
from wiretrain_node.checkpoints.coordinator import ReplicaFailed
from wiretrain_node.control.verdicts import IDLE_PHASES
from wiretrain_node.health.postmortem import REACTION

from .mirror import StandInMirror
from .rank import Crash, PeerGone, StandInRank


class StandInWorkers:
    def __init__(self, host):
        self._host, self._fleet = host, host.fleet
        self.phase, self.warning, self.notes, self.start = "ready", None, None, None
        self.ranks, self.mirror, self._suspect = [], None, None

    def prepare(self):
        if not self._host.has_secrets:
            raise WiretrainError("its secrets are gone. Run the job again.")
        self.phase, self._until = "preparing", self._host.now() + self._fleet.random.uniform(0, 2)

    def begin(self, verdict):
        self._fleet.checks.begins(self._host, verdict)
        self._verdict, self._suspect = verdict, None
        if not verdict["nodes"][self._host.name]["procs"]:
            self.phase = "running"
        elif self._fleet.script:
            self.phase, self.mirror = "restoring", StandInMirror(self._host, verdict)
        else:
            self._start_ranks()

    def halt(self, halt):
        if self.phase in IDLE_PHASES or (self.phase == "preparing" and not halt.for_good):
            return
        if self.phase != "stopping":
            self._stop("unfit" if self.phase == "preparing" else "ready", halt.why)
        self._until = min(self._until, self._host.now() + halt.grace)

    def advance(self):
        if self.phase in ("preparing", "stopping"):
            if self._host.now() >= self._until:
                self.phase = self._then if self.phase == "stopping" else "ready"
                self.close()
            return
        try:
            self._run()
        except PeerGone:
            self.fail("Connection closed by peer", doubt=REACTION)
        except Crash as error:
            self.fail(str(error))
        except ReplicaFailed as error:
            self.fail("cannot restore the checkpoint", doubt=REACTION, host=error.host)
        except OSError as error:
            self.fail(str(error))

    def fail(self, message, *, doubt=0, host=None):
        if self.phase in ("restoring", "joining", "running") and (self.ranks or self.mirror):
            self._quit_mirror()
            self.close()
            failure = blame(host or self._host.name, "worker_failed", message)
            self._stop("ready", {"failure": failure, "doubt": doubt, "at": self._host.now()})

    def suspect(self):
        return self._suspect

    def at_store(self):
        return True

    def activity(self):
        workers = [rank.work() for rank in self.ranks]
        idle = min((worker["idle"] for worker in workers), default=0)
        return {"workers": workers, "idle": idle, "awaits": [], "has_trained": False}

    def pace(self):
        return None

    def close(self):
        for rank in self.ranks:
            rank.alive = False
        self.ranks, self.mirror = [], None
        self._host.disk.open = set()

    def _run(self):
        if mirror := self.mirror:
            mirror.advance()
            if self.phase == "restoring" and self.mirror and mirror.restored is not None:
                self._start_ranks()
            elif mirror.ended:
                self._stop("finished", None)
        if self.ranks:
            self._fleet.random.shuffle(self.ranks)
            for rank in self.ranks:
                rank.advance()
                rank.alive = not rank.finished
            self.phase = "running" if all(rank.joined for rank in self.ranks) else "joining"
            self.ranks = [rank for rank in self.ranks if rank.alive]
            if not self.ranks:
                mirror.finish() if mirror else self._stop("finished", None)

    def _start_ranks(self):
        self.phase = "joining"
        self.ranks = [StandInRank(self._host, self._verdict, each) for each in range(self._fleet.procs)]

    def _quit_mirror(self):
        if self.mirror and self.mirror.restored is not None:
            self.mirror.save_journal()

    def _stop(self, then, suspect):
        self._quit_mirror()
        stubborn = self.ranks and self._fleet.random.random() < 0.4
        self.phase, self._then, self._suspect, self.mirror = "stopping", then, suspect, None
        self._until = math.inf if stubborn else self._host.now()
