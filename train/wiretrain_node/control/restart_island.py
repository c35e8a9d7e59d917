"""The leader's decisions when each host trains in a world of its own. Pure.

No failure halts the others: an attempt starts only the islands whose life it is.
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
    JobRecord,
    Launch,
    Restart,
    authority,
    blame,
    describe,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Refused
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Verdict
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import Guidance, Presence

from ..health import stalls
from .heartbeats import FRESH_SECONDS
from .leader import KEPT_RESTARTS, Leader
from .rounds import RoundCoordinator
from .verdicts import ADVICE, IDLE_PHASES, NODE_RESTARTED

STARTING, TRAINING, FINISHED = "starting", "training", "finished"
SILENT, UNFIT, LEFT_OUT = "silent", "unfit", "left out"
ASTRAY, STEPLESS = "ended out of touch", "ended without a step"
NO_STEPS = "all workers finished, but none stepped a torch optimizer, so job_islands did nothing"


class IslandLeader(Leader):
    def __init__(self, launch: Launch, record: JobRecord, now: float, *, clock: float) -> None:
        self._host, (term, _) = record["leader"], authority(record)
        self._convener = RoundCoordinator(launch, f"{self._host}-{clock:.3f}", now, term=term)
        self._convener.expected = [
            host for host in world.trainers(record["nodes"]) if host in record.get("present", ())
        ]
        self._states: dict[str, str] = {}
        self._fetched_at: dict[str, float] = {}
        self._failures: Counter[str] = Counter()
        self._last_failure: Failure | None = None
        self._quorate_at = now
        super().__init__(launch, record, now, clock=clock)

    def convene(self, presence: Presence, now: float) -> Guidance:
        life = self.verdict.get("lives", {}).get(presence["host"], math.inf)
        if presence["launch"] != self.launch["id"] or presence["life"] < life:
            raise Refused("that island is not meant to run")
        self._convener.nodes = self.verdict["nodes"]
        return self._convener.hear(presence, now)

    def to_canvass(self, now: float) -> dict[str, str]:
        """The addresses of the nodes that do not report to it, and so may follow another."""
        return {
            host: node["address"]
            for host, node in self.verdict["nodes"].items()
            if host not in self._reports or self._silence(host, now) > FRESH_SECONDS
        }

    def standings(self) -> dict[str, Island]:
        return {host: self._convener.standing(host, state) for host, state in self._states.items()}

    def readmit(self, hosts: Collection[str]) -> None:
        super().readmit(hosts)
        for host in hosts:
            del self._failures[host]

    def decide(self, now: float) -> Verdict:
        verdict = super().decide(now)
        if verdict["ending"] and "islands" not in verdict and self._states:
            if "result" not in verdict and (furthest := self._convener.furthest()):
                verdict["result"] = furthest
            self._states = {h: "stopped" if s in (STARTING, TRAINING) else s for h, s in self._states.items()}
            verdict["islands"] = self.standings()
        return verdict

    def _take_over(self) -> None:
        self.verdict["grace"], self._stage = None, self._watch

    def _begin(self, chosen: Collection[str], now: float) -> None:
        """One that is not there yet begins when it comes."""
        super()._begin(self.launch["nodes"], now)
        self.verdict["lives"] = dict.fromkeys(world.trainers(self.verdict["nodes"]), self.verdict["attempt"])

    def _watch(self, now: float) -> None:
        self._enrol()
        self._take_stock(now)
        self._states = {host: self._tend(host, now) for host in world.trainers(self.verdict["nodes"])}
        self._convener.awaited, self._convener.silent = self._in(STARTING, TRAINING), self._in(SILENT)
        hopes = self._in(STARTING, TRAINING, SILENT)
        needed, limit = self.launch["min_nodes"] or 1, self.launch["recovery_timeout"]
        if len(self._in(STARTING, TRAINING)) >= needed:
            self._quorate_at = now
        if problem := self._convener.problem():
            self._cause = problem
            self._end("failed", problem["message"] if ": " in problem["message"] else describe(problem))
        elif finished := self._in(FINISHED):
            self.verdict["result"] = finished[0]
            self._end("succeeded", f"the island {finished[0]} has finished{self._doubt(finished[0])}")
        elif lead := self._done_before():
            self.verdict["result"] = lead  # The others would train on, as they had been stopped midway.
            self._end("succeeded", f"the island {lead} had finished before, and found nothing left to do")
        elif len(self._in(STEPLESS)) == len(self._states):
            self._end("succeeded", NO_STEPS)
        elif len(hopes) < needed and not (hopes and len(hopes + self._in(STEPLESS)) == len(self._states)):
            self._give_up("too few islands can go on")
        elif now - self._quorate_at > limit:
            self._last_failure = None
            self._give_up(f"too few islands have run for {limit} s. {ADVICE}")
        else:
            self._watch_for_stalls(now)
            if self._in(TRAINING):
                self.verdict["state"] = "running"
            stalled = [f"stalled: {describe(self._stall)}"] if self._stall else []
            training = f"{len(self._in(TRAINING))} of {len(self._states)} island(s) train"
            self.verdict["detail"] = "; ".join([training, *self._describe_the_others(), *stalled])

    def _enrol(self) -> None:
        """A host that a later run has added gets the next number, so that no island's number changes."""
        for host, node in self.launch["nodes"].items():
            if node["procs"] and host not in (nodes := self.verdict["nodes"]):
                seat = node | {"node_rank": len(world.trainers(nodes)), "first_rank": world.size(nodes)}
                self.verdict["nodes"] = {**nodes, host: seat}

    def _take_stock(self, now: float) -> None:
        limit, verdict = self.launch["peer_timeout"], self.verdict
        known = {*verdict.get("present", verdict["nodes"]), *self._reports}
        verdict["present"] = [h for h in verdict["nodes"] if h in known and self._silence(h, now) <= limit]
        # Another leader may have counted further.
        verdict["attempt"] = max([verdict["attempt"], *(each["attempt"] for each in self._reports.values())])

    def _done_before(self) -> str | None:
        """The last launch's result, if it has resumed at its end while the others make steps."""
        lead = self.launch["islands"]["lead"]
        is_done = lead in self._in(STEPLESS) and self._convener.furthest() and self.launch["follows_success"]
        return lead if is_done else None

    def _doubt(self, result: str) -> str:
        """Nothing here can tell whether silent nodes are dead, or have chosen another leader."""
        away = [host for host in self.verdict["nodes"] if host not in self.verdict["present"]]
        if len(away) > len(self.verdict["present"]):
            return f", out of touch with {listed(away)}. If those have trained on, theirs is the job's result"
        is_alone = len(self._states) > 1 and self._convener.head and not self._convener.has_merged(result)
        return ", but no round has brought it the work of another" if is_alone else ""

    def _tend(self, host: str, now: float) -> str:
        """Start the island again if that is due, and return its state."""
        report, life = self._reports.get(host), self.verdict["lives"].get(host)
        if host in self._strikes.left_out:
            return LEFT_OUT
        if report is None or self._silence(host, now) > self.launch["peer_timeout"]:
            return SILENT
        phase, suspect = report["phase"], report["suspect"]
        if life is None:
            self._revive(host, f"taking in {host}", now)
        elif phase == "unfit" and suspect:
            self._convener.forget(host)
            self._last_failure = suspect["failure"]
            return UNFIT
        elif report["attempt"] < life:
            pass
        elif phase == "finished":
            self._convener.forget(host)
            return self._judge_end(report["activity"])
        elif phase == "ready":
            self._restart(suspect["failure"] if suspect else blame(host, NODE_RESTARTED), now)
        elif suspect:
            self._convener.forget(host)
        elif phase in ("running", "stopping"):
            return TRAINING
        return LEFT_OUT if host in self._strikes.left_out else STARTING

    def _judge_end(self, activity: Activity) -> str:
        """It may have been in step with an earlier leader, whose rounds have been given up."""
        if "in_step" not in activity:
            return STEPLESS
        head = self._convener.head
        return (
            FINISHED if activity["in_step"] and activity["term"] >= (head["term"] if head else 0) else ASTRAY
        )

    def _restart(self, failure: Failure, now: float) -> None:
        """A host that comes and goes is what islands are for, so only its workers' failures count."""
        host, self._last_failure = failure["host"], failure
        self._convener.forget(host)
        self._failures[host] += failure["message"] != NODE_RESTARTED
        if self._failures[host] <= self.launch["max_restarts"]:
            self._revive(host, describe(failure), now)
        else:
            self._strikes.left_out = {**self._strikes.left_out, host: failure["message"]}
            self.verdict["lives"] = {h: life for h, life in self.verdict["lives"].items() if h != host}

    def _revive(self, host: str, cause: str, now: float) -> None:
        verdict = self.verdict
        verdict["attempt"] += 1
        verdict["lives"] = {**verdict["lives"], host: verdict["attempt"]}
        restart = Restart(attempt=verdict["attempt"], at=self._epoch + now, cause=cause, members=[host])
        verdict["restarts"] = [*verdict["restarts"], restart][-KEPT_RESTARTS:]

    def _watch_for_stalls(self, now: float) -> None:
        """An island that waits for the shared weights has not stalled."""
        timeout, earlier, self._stall = self.launch.get("stall_timeout"), self._stall, None
        for host in self._in(STARTING, TRAINING):
            report = self._reports[host]
            is_current = report["attempt"] >= self.verdict["lives"][host]
            if not is_current or report["phase"] in (*IDLE_PHASES, "preparing", "stopping"):
                continue
            nodes = self._hearing.activities([host], now, steady_for=0)
            if self._convener.is_fetching(host):
                self._fetched_at[host] = now
            if not nodes or now - self._fetched_at.get(host, -math.inf) < (timeout or stalls.WARNING_SECONDS):
                continue
            if timeout and (stall := stalls.in_training(nodes, timeout)):
                self._restart(stall.failure, now)
            elif stall := stalls.in_training(nodes, stalls.warning_seconds(self.launch)):
                is_known = earlier and earlier["host"] == host
                self._stall = self._stall or (earlier if is_known else stall.failure)

    def _give_up(self, reason: str) -> None:
        lost = next(host for host, state in self._states.items() if state not in (STARTING, TRAINING))
        self._cause = self._last_failure or blame(lost, self._states[lost])
        self._end(
            "failed", f"{describe(self._cause)}, and {reason} ({'; '.join(self._describe_the_others())})"
        )

    def _describe_the_others(self) -> list[str]:
        states = dict.fromkeys(state for state in self._states.values() if state != TRAINING)
        return [f"{state}: {listed(self._in(state))}" for state in states]

    def _in(self, *states: str) -> list[str]:
        return [host for host, state in self._states.items() if state in states]
