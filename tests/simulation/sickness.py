"""Schedules with one sick host, or with a job that only looks sick, and what the leader must make of each."""

from .checks import Checks, require
from .rank import STEPS, Crash
from .schedule import Schedule
from .scripts import SCRIPTS
from .workers import StandInWorkers

STALL_SECONDS = 12
KINDS = ("hang", "crash loop", "hang loop", "bug", "slow", "long evaluation", "stuck setup", "stuck copy")


class StandInSickWorkers(StandInWorkers):
    def prepare(self):
        super().prepare()
        self._began_at = self._host.now()

    def begin(self, verdict):
        super().begin(verdict)
        self._began_at = self._host.now()

    def advance(self):
        if not self._is_stuck():
            super().advance()

    def activity(self):
        if not self._is_stuck():
            return super().activity()
        conducts = self.phase == "restoring" and self._host.name == "a"
        idle = self._host.now() - self._began_at
        return {**super().activity(), "idle": idle, "awaits": [self._fleet.sick] * conducts}

    def _is_stuck(self):
        kind = self._fleet.kind
        if self.phase == "preparing":
            return kind == "stuck setup" and self._host.name == self._fleet.sick
        return kind == "stuck copy" and self.phase == "restoring" and self._verdict["attempt"] == 1


class Diagnosis(Checks):
    def _judge_end(self, record):
        fleet = self._fleet
        kind, sick, left_out = fleet.kind, fleet.sick, list(record.get("left_out", ()))
        causes = [restart["cause"] for restart in record["restarts"]]
        self.seen[kind] += 1
        state = "failed" if kind in ("bug", "stuck setup") else "succeeded"
        require(record["state"] == state, f"a job with a {kind} has not {state}", record["detail"])
        require(left_out == [sick] * kind.endswith("loop"), "the wrong hosts are left out", left_out)
        if kind in ("slow", "long evaluation"):
            require(not causes, "a healthy job is killed", causes)
        elif kind != "bug":
            named = [*causes, record["detail"]][0]
            require(named.startswith(f"{sick}: "), "the sick host is not named", named)


class SickSchedule(Schedule):
    workers_for, checks_for = StandInSickWorkers, Diagnosis

    def ailment(self, rank, step):
        kind, now = self.kind, lambda: self.timeline.now
        if kind == "bug" and step == self._step:
            raise Crash("exited with status 1")
        if rank.host != self.sick or not (kind == "slow" or step == self._step):
            return
        if kind == "crash loop":
            raise Crash("was killed by signal 11")
        while kind == "hang loop" or (kind == "hang" and rank.attempt == 1):
            yield True
        until = now() + {"slow": 3, "long evaluation": 4 * STALL_SECONDS}.get(kind, 0)
        while now() < until:
            rank.worked_at = now()
            self.checks.progress()
            yield True

    def _plan_launch(self):
        random = self.random
        self.kind, self.sick = random.choice(KINDS), random.choice(self.trainers)
        self._step = random.randrange(STEPS)
        self.script, self.untidy = SCRIPTS[0] if self.kind == "stuck copy" else None, False
        self.checks.excuse(*(self.trainers if self.kind == "bug" else [self.sick]))
        terms = {"stall_timeout": STALL_SECONDS, "max_restarts": 5, "min_nodes": len(self.trainers) - 1}
        return super()._plan_launch() | terms

    def _plan_faults(self, hosts):
        self.timeline.note(self.sick, f"FAULT {self.kind}")
