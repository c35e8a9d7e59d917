"""The restart policy of a job with islands: a failure restarts only the island on which it happens.

Each start of an island is a new attempt, which the verdict names as that island's incarnation.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.activity import Activity
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    Failure,
    Island,
    blame,
    describe,
    term_of,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Refused
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reasons import INCURABLE
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import SyncRequest, SyncResponse

from ..health import stalls
from .heartbeats import Fault
from .leader import Leader, RestartPolicy
from .models import Models
from .verdicts import ADVICE, IDLE_PHASES, NODE_RESTARTED

STARTING, TRAINING, FINISHED = "starting", "training", "finished"
SILENT, UNFIT, LEFT_OUT = "silent", "unfit", "left out"
ASTRAY, STEPLESS = "ended out of touch", "ended without a step"
NO_STEPS = "all workers finished, but none stepped a torch optimizer, so job_islands did nothing"
NO_ROUND = ", but no round of its last model in this launch has brought it the work of another"
ALONE = (
    "this island has finished before any round had brought it the work of another, so its model is one "
    "host's. Train for longer, lower job_diloco_every, or see why the other islands did not take part."
)


class RestartIsland(RestartPolicy):
    def __init__(self, leader: Leader, now: float) -> None:
        super().__init__(leader, now)
        verdict, name = leader.verdict, f"{leader.host}-{leader.epoch + now:.3f}"
        self._rounds = Models(self.launch, name, now, term=term_of(verdict))
        self._rounds.expected = [h for h in world.trainers(verdict["nodes"]) if h in verdict["voters"][-1]]
        self._states: dict[str, str] = {}
        self._fetched_at: dict[str, float] = {}
        self._failures: Counter[str] = Counter()
        self._last_failure: Failure | None = None
        self._refusal: Failure | None = None
        self._enough_at = now  # When enough islands last ran.

    def take_over(self, fault: Fault) -> None:
        self.verdict["grace"] = None

    def advance(self, now: float) -> None:
        verdict = self.verdict
        if not verdict["attempt"]:
            if not self.leader.gather(now):
                return
            self.leader.begin(
                self.launch["nodes"], now
            )  # An island that is not there yet begins when it comes.
            verdict["lives"] = dict.fromkeys(world.trainers(verdict["nodes"]), verdict["attempt"])
        self._enrol()
        self._states = {host: self._tend(host, now) for host in world.trainers(verdict["nodes"])}
        self._rounds.awaited, self._rounds.silent = self._in(STARTING, TRAINING), self._in(SILENT)
        self._judge(now)
        if self.leader.outcome:
            self._sum_up()

    def conclude(self, now: float) -> None:
        self._sum_up()

    def readmit(self, hosts: Collection[str]) -> None:
        super().readmit(hosts)
        for host in hosts:
            del self._failures[host]

    def sync(self, request: SyncRequest, now: float) -> SyncResponse:
        if request["incarnation"] < self.verdict.get("lives", {}).get(request["host"], math.inf):
            raise Refused("that island is not meant to run")
        if not self.leader.quorum.holds(now):
            raise Refused("the leader has no majority")
        self._rounds.nodes = self.verdict["nodes"]
        return self._rounds.hear(request, now)

    def islands(self) -> dict[str, Island]:
        return {host: self._rounds.of(host).standing(host, state) for host, state in self._states.items()}

    def _judge(self, now: float) -> None:
        leader, verdict = self.leader, self.verdict
        running, hopes = self._in(STARTING, TRAINING), self._in(STARTING, TRAINING, SILENT)
        needed, limit = self.launch["min_nodes"] or 1, self.launch["recovery_timeout"]
        # The islands may well have run while this leader was away itself.
        self._enough_at = now if len(running) >= needed else max(self._enough_at, self.heartbeats.returned_at)
        if problem := self._rounds.problem():
            leader.fail(problem)
        elif self._refusal:
            leader.cause = self._refusal
            leader.end("failed", describe(self._refusal))
        elif finished := self._in(FINISHED):
            self._end_with(finished[0])
        elif last := self._done_before():
            verdict["result"] = last  # The others would train on, as they had been stopped midway.
            leader.end("succeeded", f"the island {last} had finished before, and found nothing left to do")
        elif len(self._in(STEPLESS)) == len(self._states):
            leader.end("succeeded", NO_STEPS)
        elif len(hopes) < needed and not (hopes and len(hopes + self._in(STEPLESS)) == len(self._states)):
            self._give_up("too few islands can go on")
        elif now - self._enough_at > limit:
            self._last_failure = None
            self._give_up(f"too few islands have run for {limit} s. {ADVICE}")
        else:
            self._watch_for_stalls(now)
            if self._in(TRAINING):
                verdict["state"] = "running"
            parts = [f"{len(self._in(TRAINING))} of {len(self._states)} island(s) train"]
            parts += self._describe_the_others()
            parts += [describe(self._last_failure)] if self._last_failure and self._in(UNFIT) else []
            parts += [] if leader.quorum.holds(now) else ["no rounds without a majority of the hosts"]
            parts += [f"stalled: {describe(leader.stall)}"] if leader.stall else []
            verdict["detail"] = "; ".join(parts)

    def _end_with(self, host: str) -> None:
        self.verdict["result"], has_company = host, len(self._states) > 1
        if has_company and not self._rounds.has_merged(host):
            self.leader.fail(Fault([host], "refused", ALONE))
        else:
            remark = NO_ROUND * (has_company and not self._rounds.of(host).has_merged(host))
            self.leader.end("succeeded", f"the island {host} has finished{remark}")

    def _sum_up(self) -> None:
        verdict = self.verdict
        if "islands" not in verdict and self._states:
            if "result" not in verdict and (furthest := self._rounds.of(None).furthest()):
                verdict["result"] = furthest
            self._states = {h: "stopped" if s in (STARTING, TRAINING) else s for h, s in self._states.items()}
            verdict["islands"] = self.islands()

    def _enrol(self) -> None:
        """A host that a later run has added gets the next number, so that no island's number changes."""
        for host, node in self.launch["nodes"].items():
            if node["procs"] and host not in (nodes := self.verdict["nodes"]):
                seat = node | {"node_rank": len(world.trainers(nodes)), "first_rank": world.size(nodes)}
                self.verdict["nodes"] = {**nodes, host: seat}

    def _done_before(self) -> str | None:
        """The last launch's result, if it has resumed at its end while the others make steps."""
        last = self.launch["islands"]["lead"]
        is_done = (
            last in self._in(STEPLESS) and self._rounds.of(None).furthest() and self.launch["follows_success"]
        )
        return last if is_done else None

    def _tend(self, host: str, now: float) -> str:
        """Start the island again if that is due, and return its state."""
        report, incarnation = self.heartbeats.reports.get(host), self.verdict["lives"].get(host)
        if host in self.leader.strikes.left_out:
            return LEFT_OUT
        if report is None or self.heartbeats.silence(host, now) > self.launch["peer_timeout"]:
            return SILENT
        phase, suspect = report["phase"], report["suspect"]
        if incarnation is None:
            self._start(host, f"taking in {host}", now)
        elif phase == "unfit" and suspect:
            self._rounds.forget(host)
            self._last_failure = suspect["failure"]
            return UNFIT
        elif report["attempt"] < incarnation:
            pass
        elif phase == "finished":
            self._rounds.forget(host)
            return self._judge_end(host, report["activity"])
        elif suspect and suspect["failure"]["reason"] in INCURABLE:
            self._refusal = suspect["failure"]
        elif phase == "ready":
            self._restart(
                suspect["failure"] if suspect else blame(host, "node_restarted", NODE_RESTARTED), now
            )
        elif suspect:
            self._rounds.forget(host)
        elif phase in ("running", "stopping"):
            return TRAINING
        return LEFT_OUT if host in self.leader.strikes.left_out else STARTING

    def _judge_end(self, host: str, activity: Activity) -> str:
        """An island that was in step with an earlier leader lacks the rounds that this one has committed."""
        if "in_step" not in activity:
            return STEPLESS
        term = version["term"] if (version := self._rounds.of(host).version) else 0
        return FINISHED if activity["in_step"] and activity["term"] >= term else ASTRAY

    def _restart(self, failure: Failure, now: float) -> None:
        """A host that comes and goes is what islands are for, so only its workers' failures count."""
        host, strikes, self._last_failure = failure["host"], self.leader.strikes, failure
        self._rounds.forget(host)
        self._failures[host] += failure["reason"] != "node_restarted"
        if self._failures[host] <= self.launch["max_restarts"]:
            self._start(host, describe(failure), now)
        else:
            strikes.left_out = {**strikes.left_out, host: failure["message"]}
            self.verdict["lives"] = {h: number for h, number in self.verdict["lives"].items() if h != host}

    def _start(self, host: str, cause: str, now: float) -> None:
        self.leader.note_down_restart(cause, [host], now)
        self.verdict["attempt"] = self.leader.next_attempt()
        self.verdict["lives"] = {**self.verdict["lives"], host: self.verdict["attempt"]}

    def _watch_for_stalls(self, now: float) -> None:
        """An island that waits for the shared weights has not stalled."""
        leader, timeout = self.leader, self.launch.get("stall_timeout")
        earlier, leader.stall = leader.stall, None
        for host in self._in(STARTING, TRAINING):
            report = self.heartbeats.reports[host]
            is_current = report["attempt"] >= self.verdict["lives"][host]
            if not is_current or report["phase"] in (*IDLE_PHASES, "preparing", "stopping"):
                continue
            nodes = self.heartbeats.activities([host], now, steady_for=0)
            if self._rounds.of(host).is_fetching(host) or not leader.quorum.holds(now):
                self._fetched_at[host] = now
            if not nodes or now - self._fetched_at.get(host, -math.inf) < (timeout or stalls.WARNING_SECONDS):
                continue
            if timeout and (stall := stalls.in_training(nodes, timeout)):
                self._restart(stall.failure, now)
            elif stall := stalls.in_training(nodes, stalls.warning_seconds(self.launch)):
                is_known = earlier and earlier["host"] == host
                leader.stall = leader.stall or (earlier if is_known else stall.failure)

    def _give_up(self, why: str) -> None:
        host, state = next(each for each in self._states.items() if each[1] not in (STARTING, TRAINING))
        self.leader.cause = cause = self._last_failure or blame(
            host, "silent" if state == SILENT else "unfit", state
        )
        self.leader.end("failed", f"{describe(cause)}, and {why} ({'; '.join(self._describe_the_others())})")

    def _describe_the_others(self) -> list[str]:
        states = dict.fromkeys(state for state in self._states.values() if state != TRAINING)
        return [f"{state}: {listed(self._in(state))}" for state in states]

    def _in(self, *states: str) -> list[str]:
        return [host for host, state in self._states.items() if state in states]
