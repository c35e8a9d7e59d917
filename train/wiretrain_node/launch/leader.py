"""The leader's decisions about a launch, from what the nodes report. Pure: time is an argument.

A launch cycles through three stages: gather the nodes, watch an attempt, and wind it down. Only the leader
starts an attempt. It waits until each member of the last one has reported that it has stopped, or has been
silent for so long that its lease has run out. So two attempts never train at once.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from itertools import accumulate
from typing import Literal

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    FINAL_STATES,
    Failure,
    JobRecord,
    Launch,
    Restart,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Report, Suspect, Verdict

from .postmortem import REACTION
from .verdicts import ADVICE, IDLE_PHASES, LOST_LEADER, SHORT_GRACE_SECONDS, blame, describe, verdict_of

FRESH_SECONDS = 5  # A node that has been silent for longer is not counted on.
FENCE_MARGIN_SECONDS = 1
SETTLE_SECONDS = 3  # Nodes that return together should cause one restart.
KEPT_RESTARTS = 100
KEPT_MEMBERS = 5000  # In all restarts together, so that a verdict fits in one message.


class Leader:
    def __init__(self, launch: Launch, record: JobRecord, now: float, *, clock: float) -> None:
        """`clock` is the time of day at `now`. A record with an attempt is an earlier supervisor's."""
        self.launch = launch  # Its nodes may change.
        self.verdict = verdict_of(record)
        self._reports: dict[str, Report] = {}
        self._heard: dict[str, float] = {}
        self._back_at: dict[str, float] = {}  # When a node last reported after a silence.
        self._suspects: dict[str, Suspect] = {}
        self._born, self._epoch, self._started_at = now, clock - now, record["started_at"]
        self._progressed = now  # Deadlines count from the last progress, as a large fleet is slow.
        self._whole_at = now  # The last time at which no node was waiting to join.
        self._stage: Callable[[float], None] = self._gather
        self._outcome: Literal["failed", "growing", "stopped", "succeeded"] = "failed"
        self._cause: Failure | None = None
        self._halted: set[str] = set()  # The nodes that are known to have heard of this attempt's halt.
        self._halted_at = now
        self._absence = ""
        self._stranded: set[str] = set()  # The nodes whose trouble that absence explains.
        self._returned_at, self._returned_in = now, 0
        gathering = record["restarts"] and record["restarts"][-1]["attempt"] > record["attempt"]
        if record["attempt"] and not gathering:
            self._fail([launch["leader"]], "the node was restarted while the job ran")

    def hear(self, report: Report, now: float, *, holding: Verdict | None = None) -> None:
        """`holding` is the verdict that the node had when it reported, if that is known."""
        host = report["host"]
        if host not in self._reports and self._stage == self._gather:
            self._progressed = now
        if self._silence(host, now) >= FRESH_SECONDS:
            self._back_at[host] = now
        self._reports[host], self._heard[host] = report, now
        if holding and holding["grace"] is not None and holding["attempt"] == self.verdict["attempt"]:
            self._halted.add(host)
        trains_on = report["phase"] == "running" and now - self._returned_at > self.launch["peer_timeout"]
        if trains_on or report["attempt"] > self._returned_in:
            self._stranded.discard(host)

    def note_restart(self, now: float) -> None:
        """An earlier supervisor has led this launch, and nothing tells for how long there was none."""
        self._strand(self.launch["nodes"], "the node was restarted", now)

    def note_pause(self, seconds: float, now: float) -> None:
        """This node has not run for so long, so it could neither hear the others nor renew their leases."""
        self._progressed += seconds
        if seconds > self.launch["peer_timeout"] - FRESH_SECONDS:
            in_touch = [host for host in self._heard if self._silence(host, now) < seconds + FRESH_SECONDS]
            unheard = self.launch["nodes"].keys() - self._heard.keys()
            self._strand([*in_touch, *unheard], f"the node stood still for {seconds:.0f} s", now)

    def decide(self, now: float) -> Verdict:
        if self.verdict["state"] in FINAL_STATES:
            return self.verdict
        self.verdict = self.verdict.copy()
        # A node that is told to stop does so at once, and its peers may fail before its report arrives.
        if not self.verdict["ending"] or (self._outcome == "failed" and self._cause is None):
            timeout = self.launch["timeout"]
            if stop := next(filter(None, (report["stop"] for report in self._reports.values())), None):
                self._end("stopped", stop)
            elif timeout and self._epoch + now - self._started_at > timeout:
                self._end("stopped", f"job_timeout of {timeout} s reached")
        stage = None
        while stage != self._stage and self.verdict["state"] not in FINAL_STATES:
            stage = self._stage
            stage(now)
        return self.verdict

    def _gather(self, now: float) -> None:
        launch, first = self.launch, self.verdict["attempt"] == 0
        everyone = len(world.trainers(launch["nodes"]))
        needed = launch["min_nodes"] or everyone
        chosen = self._connected(self._fresh(now, "ready", "finished"))
        missing = [host for host in launch["nodes"] if host not in chosen]
        if preparing := self._fresh(now, "preparing"):
            self._progressed = now
        limit = launch["join_timeout" if first else "recovery_timeout"]
        late = now - self._progressed > limit
        # A node with no failure to show has only had its preparation halted, and prepares again.
        unfit = {h: suspect for h in self._fresh(now, "unfit") if (suspect := self._reports[h]["suspect"])}
        if unfit and (first or everyone - len(unfit) < needed or launch["leader"] in unfit):
            self._cause = next(iter(unfit.values()))["failure"]
            self._end("failed", describe(self._cause))
        elif unfenced := [host for host in self.verdict["nodes"] if self._may_train(host, now)]:
            self.verdict["detail"] = f"making sure that {listed(unfenced)} has stopped"
        elif (
            self._count(chosen) >= needed
            and launch["leader"] in chosen
            and (not first or not missing or late)
        ):
            self._begin(chosen, now)
        elif late:
            self._give_up_on(missing, limit, now)
        elif first and preparing:
            self.verdict["detail"] = f"preparing on {listed(preparing)}"
        else:
            self.verdict["detail"] = f"waiting for {listed(missing)}"

    def _watch(self, now: float) -> None:
        launch, members, limit = self.launch, self.verdict["nodes"], self.launch["peer_timeout"]
        phases = {host: self._phase(host) for host in members}
        working = [host for host in members if phases[host] != "finished"]
        if self._note_suspects():
            self._halt("failed", "a node failed; stopping the others")
        elif lost := [host for host in working if self._silence(host, now) > limit]:
            self._fail(*self._account_for(lost, f"silent for {limit} s. {ADVICE}"))
        elif cut := self._cut_link(working, now):
            worst, other = cut
            self._fail(*self._account_for([worst], f"no path to {other} for {limit} s. Run doctor.yml."))
        elif "restoring" in phases.values():
            self._progressed, self.verdict["detail"] = now, "copying the checkpoint"
        elif joining := [host for host in members if phases[host] in ("ready", "joining")]:
            self.verdict["detail"] = "forming the world"
            if now - self._progressed > launch["join_timeout"]:
                # All wait at the rendezvous for the one that has not reached it, or for the store itself.
                away = [host for host in joining if not self._reports[host]["at_store"]]
                store = world.store_host(launch, members)
                self._fail(
                    [store] if store and store in away else away or joining,
                    f"never joined: no worker started in {launch['join_timeout']} s. "
                    "See its torchrun lines in the logs.",
                )
        elif self._count(working):
            detail = f"{world.size(members)} worker(s) on {self._count(members)} node(s)"
            self.verdict.update({"state": "running", "detail": detail})
            if len(working) == len(members):
                self._grow(now)
        else:
            self._end("succeeded", "all workers finished")

    def _wind_down(self, now: float) -> None:
        """Go on once the nodes have stopped, when all their failures are known."""
        concerned = self.launch["nodes"] if self.verdict["ending"] else self.verdict["nodes"]
        if any(
            self._silence(host, now) < FRESH_SECONDS and self._reports[host]["phase"] not in IDLE_PHASES
            for host in concerned
            if host in self._reports
        ):
            return
        if self._outcome == "failed" and self._cause is None and self._note_suspects():
            self._cause = self._first_failure(now)
            self.verdict["detail"] = describe(self._cause)
        if self.verdict["ending"] and self._outcome != "growing":
            self.verdict.update(
                {"state": self._outcome, "failure": self._cause if self._outcome == "failed" else None}
            )
            return
        restart = Restart(
            attempt=self.verdict["attempt"] + 1,
            at=self._epoch + now,
            cause=self.verdict["detail"],
            members=[],
        )
        self.verdict["state"] = "restarting"
        self.verdict["restarts"] = [*self.verdict["restarts"], restart][-KEPT_RESTARTS:]
        self.verdict["restarts_left"] -= self._outcome == "failed"
        self._stage, self._cause, self._progressed, self._halted_at = self._gather, None, now, now

    def _begin(self, chosen: Collection[str], now: float) -> None:
        nodes = world.seat(self.launch["nodes"], chosen)
        if restarts := self.verdict["restarts"]:
            self.verdict["restarts"] = _bounded(
                [*restarts[:-1], {**restarts[-1], "members": world.trainers(nodes)}]
            )
        self.verdict.update({"attempt": self.verdict["attempt"] + 1, "nodes": nodes, "grace": None})
        self._stage, self._progressed, self._whole_at = self._watch, now, now
        self._suspects.clear()
        self._halted.clear()

    def _grow(self, now: float) -> None:
        members = self.verdict["nodes"]
        waiting = [host for host in self._fresh(now, "ready", "finished") if host not in members]
        chosen = self._connected([*members, *waiting]) if waiting else members
        if len(chosen) <= len(members):
            self._whole_at = now
        elif now - self._whole_at > SETTLE_SECONDS:
            self._halt("growing", f"taking in {listed(host for host in chosen if host not in members)}")

    def _halt(self, outcome: Literal["failed", "growing"], detail: str) -> None:
        if outcome == "failed" and not self.verdict["restarts_left"]:
            self._end(outcome, detail)
            return
        grace = self.launch["stop_grace"]
        self.verdict["grace"] = min(grace, SHORT_GRACE_SECONDS) if outcome == "failed" else grace
        self.verdict["detail"], self._stage, self._outcome = detail, self._wind_down, outcome

    def _end(self, outcome: Literal["failed", "stopped", "succeeded"], detail: str) -> None:
        self.verdict.update({"grace": self.launch["stop_grace"], "detail": detail, "ending": True})
        self._stage, self._outcome = self._wind_down, outcome

    def _fail(self, hosts: list[str], message: str) -> None:
        self._cause = blame(hosts[0], message)
        self._halt("failed", f"{listed(hosts)}: {message}")

    def _give_up_on(self, missing: list[str], limit: int, now: float) -> None:
        silent = [
            host for host in missing if host not in self._reports or self._silence(host, now) > FRESH_SECONDS
        ]
        # Or the blame would fall on a node whose path to a latecomer is not up yet.
        silent = silent or [host for host, at in self._back_at.items() if now - at < FRESH_SECONDS]
        if not silent:
            unreached = listed(self._reports[missing[0]]["unreached"]) or "a peer"
            hosts, message = missing[:1], f"no path to {unreached} in {limit} s. Run doctor.yml."
        elif self.verdict["attempt"]:
            hosts, message = silent, f"lost, and not back in {limit} s. {ADVICE}"
        else:
            hosts, message = (
                silent,
                f"never joined: not heard from in {limit} s. Check its node and its link.",
            )
        hosts, message = self._account_for(hosts, message)
        self._cause = blame(hosts[0], message)
        self._end("failed", f"{listed(hosts)}: {message}")

    def _strand(self, hosts: Collection[str], absence: str, now: float) -> None:
        self._stranded.update(hosts)
        self._stranded.discard(self.launch["leader"])
        self._absence, self._returned_at, self._returned_in = absence, now, self.verdict["attempt"]

    def _account_for(self, hosts: list[str], message: str) -> tuple[list[str], str]:
        """Whom to blame for lost contact with these hosts. It is the leader, if it was away itself."""
        if others := [host for host in hosts if host not in self._stranded]:
            return others, message
        return [self.launch["leader"]], f"{self._absence}, and lost touch with {listed(hosts)}. {ADVICE}"

    def _note_suspects(self) -> bool:
        """Keep this attempt's failures, as a node that starts afresh forgets its own."""
        for report in self._in_attempt():
            if suspect := report["suspect"]:
                at = suspect["at"] - report["clock"] + self._heard[report["host"]]
                self._suspects[report["host"]] = {**suspect, "at": at}
        return bool(self._suspects)

    def _first_failure(self, now: float) -> Failure:
        first = min(self._suspects.values(), key=lambda suspect: (suspect["doubt"], suspect["at"]))
        silent = [host for host in self.verdict["nodes"] if self._silence(host, now) >= FRESH_SECONDS]
        if silent and first["doubt"] >= REACTION:
            hosts, message = self._account_for(silent, f"went silent. {ADVICE}")
        elif first["failure"]["message"].startswith(LOST_LEADER):
            hosts, message = self._account_for([first["failure"]["host"]], first["failure"]["message"])
        else:
            return first["failure"]
        return blame(hosts[0], message)

    def _cut_link(self, hosts: list[str], now: float) -> tuple[str, str] | None:
        """The node that lacks the most paths, and a peer of it. One that is just back gets time."""
        steady = dict.fromkeys(
            host
            for host in hosts
            if self._silence(host, now) < FRESH_SECONDS < now - self._back_at.get(host, -math.inf)
        )
        cut = [(a, b) for a in steady for b in self._reports[a]["cut"] if b in steady]
        ends = Counter(host for pair in cut for host in pair if host != self.launch["leader"])
        for worst, _ in ends.most_common(1):
            return worst, next(a if b == worst else b for a, b in cut if worst in (a, b))
        return None

    def _connected(self, hosts: list[str]) -> Collection[str]:
        """Leave out nodes, never the leader, until a path joins each pair."""
        kept = dict.fromkeys(hosts)
        lacks: defaultdict[str, Counter[str]] = defaultdict(Counter)
        broken = ((a, b) for a in kept for b in self._reports[a]["unreached"] if b in kept)
        for a, b in broken:
            lacks[a][b] += 1
            lacks[b][a] += 1
        ends = {host: sum(peers.values()) for host, peers in lacks.items() if host != self.launch["leader"]}
        while ends := {host: count for host, count in ends.items() if count and host in kept}:
            worst = max(ends, key=lambda host: (ends[host], host not in self.verdict["nodes"], host))
            del kept[worst]
            for peer in lacks[worst].keys() & ends.keys():
                ends[peer] -= lacks[worst][peer]
        return kept

    def _may_train(self, host: str, now: float) -> bool:
        report = self._reports.get(host)
        if report and report["phase"] in (*IDLE_PHASES, "preparing"):
            # A node that has not begun the attempt might still do so, on a lease from before the halt.
            lapsed = self._heard[host] - self._halted_at > self.launch["peer_timeout"]
            if report["attempt"] >= self.verdict["attempt"] or host in self._halted or lapsed:
                return False
        return (
            self._silence(host, now)
            < self.launch["peer_timeout"] + SHORT_GRACE_SECONDS + FENCE_MARGIN_SECONDS
        )

    def _fresh(self, now: float, *phases: str) -> list[str]:
        return [
            host
            for host in self.launch["nodes"]
            if host in self._reports
            and self._reports[host]["phase"] in phases
            and self._silence(host, now) < FRESH_SECONDS
        ]

    def _in_attempt(self) -> list[Report]:
        """The reports of the members that have begun this attempt, or never can."""
        reports = (self._reports.get(host) for host in self.verdict["nodes"])
        attempt = self.verdict["attempt"]
        return [each for each in reports if each and (each["attempt"] == attempt or each["phase"] == "unfit")]

    def _phase(self, host: str) -> str:
        report = self._reports[host]
        return report["phase"] if report["attempt"] == self.verdict["attempt"] else "ready"

    def _silence(self, host: str, now: float) -> float:
        return now - self._heard.get(host, self._born)

    def _count(self, hosts: Collection[str]) -> int:
        return sum(1 for host in hosts if self.launch["nodes"][host]["procs"])


def _bounded(restarts: list[Restart]) -> list[Restart]:
    """The older restarts of a large fleet give up their lists of members."""
    totals = list(accumulate(len(restart["members"]) for restart in reversed(restarts)))[::-1]
    return [
        each if total <= KEPT_MEMBERS else {**each, "members": []} for each, total in zip(restarts, totals)
    ]
