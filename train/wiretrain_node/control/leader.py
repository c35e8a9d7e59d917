"""What every leader decides, whatever its restart policy: when the nodes are ready, and how a launch ends.

The leader may halt workers or fail on its own. To begin an attempt or to succeed, it needs a majority to
have stored that decision first, so that no later leader can undo it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Literal

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    FINAL_STATES,
    Failure,
    Island,
    JobRecord,
    Launch,
    Restart,
    describe,
    term_of,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Refused
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reasons import Reason
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Report, Verdict
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import SyncRequest, SyncResponse

from ..health.strikes import Strikes
from .heartbeats import FRESH_SECONDS, Fault, Heartbeats
from .quorum import Quorum, can_elect, next_voters
from .verdicts import ADVICE, IDLE_PHASES, NODE_RESTARTED, SHORT_GRACE_SECONDS, bounded, verdict_of

FENCE_MARGIN_SECONDS = 1
RESIGN_SECONDS = 3  # An unfit leader stays so long, for the others to hear why the last attempt ended.
CANNOT_WRITE = "cannot write the job's record. Make room on its disk."
Outcome = Literal["failed", "stopped", "succeeded"]


class RestartPolicy:
    """What a failure restarts. It is all that differs between the leaders of two jobs."""

    def __init__(self, leader: Leader, now: float) -> None:
        self.leader, self.launch, self.heartbeats = leader, leader.launch, leader.heartbeats

    @property
    def verdict(self) -> Verdict:
        return self.leader.verdict

    def take_over(self, fault: Fault) -> None:
        """Go on from the attempt of an earlier leader, which `fault` has ended."""
        raise NotImplementedError

    def advance(self, now: float) -> None:
        """Start, watch and restart the workers, until the launch is ending."""
        raise NotImplementedError

    def conclude(self, now: float) -> None:
        """Complete the verdict of a launch that is ending, now that its workers have stopped."""
        raise NotImplementedError

    def readmit(self, hosts: Collection[str]) -> None:
        self.leader.strikes.readmit(hosts)

    def sync(self, request: SyncRequest, now: float) -> SyncResponse:
        raise Refused("the job has no islands")

    def islands(self) -> dict[str, Island]:
        return {}


class Leader:
    def __init__(
        self,
        launch: Launch,
        record: JobRecord,
        policy: Callable[[Leader, float], RestartPolicy],
        now: float,
        *,
        clock: float,
    ) -> None:
        """`clock` is the time of day at `now`."""
        self.launch = launch  # Its nodes may change.
        self.host, self.epoch = record["leader"], clock - now
        self.verdict = verdict_of(record)
        self.verdict.setdefault("voters", [list(launch["nodes"])])
        # An earlier supervisor may have announced revisions that a full disk kept it from storing.
        self.verdict["revision"] = max(record.get("revision", 0) + 1, int(clock * 1000))
        self.heartbeats, self.strikes = Heartbeats(self.host, now), Strikes(record.get("left_out", {}))
        self.quorum = Quorum(
            self.host, term_of(record), lease_seconds=launch["peer_timeout"], now=now, clock=clock
        )
        self.outcome: Outcome | None = record.get("outcome")
        self.cause: Failure | None = None
        self.stall: Failure | None = None
        self.progressed_at = now  # Deadlines count from the last progress, as a large fleet is slow.
        self.halted_at = now
        self.halted: set[str] = set()  # The nodes that are known to have heard of this attempt's halt.
        self.resigns = False
        self._proposed = self.verdict["revision"] if record["attempt"] else 0
        self._supported_at, self._held = now, False
        self._old_leases_end = now + launch["peer_timeout"]
        self.policy = policy(self, now)

    @property
    def is_committed(self) -> bool:
        """Whether a majority has stored the verdict's attempt and outcome."""
        return self.quorum.committed >= self._proposed

    def hear(self, report: Report, now: float, *, holding: Verdict | None = None) -> None:
        """`holding` is the verdict that the node had when it reported, if that is known."""
        host, heartbeats = report["host"], self.heartbeats
        if host not in heartbeats.reports and (
            not self.verdict["attempt"] or self.verdict["grace"] is not None
        ):
            self.progressed_at = now
        heartbeats.hear(report, now)
        if holding and holding["grace"] is not None and holding["attempt"] == self.verdict["attempt"]:
            self.halted.add(host)
        is_past = now - heartbeats.returned_at > self.launch["peer_timeout"]
        if (report["phase"] == "running" and is_past) or report["attempt"] > heartbeats.returned_in:
            heartbeats.stranded.discard(host)

    def note_taken(self, host: str, job: str) -> None:
        """Another job holds this host. A launch that has not begun gives its other hosts back."""
        if not (self.verdict["attempt"] or self.outcome):
            self.fail(Fault([host], "taken", f"{job} has taken it first. Run again."))

    def note_restart(self, now: float) -> None:
        """An earlier supervisor has led this launch, and nothing tells for how long there was none."""
        self.heartbeats.strand(self.launch["nodes"], "the node was restarted", now, self.verdict["attempt"])
        if self.verdict["attempt"] and not self.outcome:
            self.policy.take_over(Fault([self.host], "node_restarted", NODE_RESTARTED))

    def note_election(self, former: str, now: float) -> None:
        self._old_leases_end = now
        if not self.outcome:
            limit = self.launch["peer_timeout"]
            self.policy.take_over(Fault([former], "silent", f"silent for {limit} s. {ADVICE}"))

    def note_pause(self, seconds: float, now: float) -> None:
        """This node has not run for so long, so it could neither hear the others nor renew their leases."""
        self.progressed_at += seconds
        self._supported_at += seconds
        heartbeats = self.heartbeats
        if seconds > self.launch["peer_timeout"] - FRESH_SECONDS:
            in_touch = [h for h in heartbeats.heard if heartbeats.silence(h, now) < seconds + FRESH_SECONDS]
            unheard = self.launch["nodes"].keys() - heartbeats.heard.keys()
            absence = f"the node stood still for {seconds:.0f} s"
            heartbeats.strand([*in_touch, *unheard], absence, now, self.verdict["attempt"])

    def decide(self, now: float) -> Verdict:
        before = self.verdict
        if before["state"] in FINAL_STATES:
            return before
        self.verdict = verdict = before.copy()
        if not verdict["attempt"]:
            verdict["voters"] = [list(self.launch["nodes"])]
            self.quorum.assume_support(self.launch["nodes"], now)
        self.quorum.count(verdict["voters"], now)
        if not self.outcome:
            verdict.pop("reason", None)
            if not self.quorum.holds(now):
                verdict["reason"] = "short_of_hosts"
        self._obey_stops(now)
        self._require_majority(now)
        if not self.outcome:
            self.policy.advance(now)
        self._revise(before, now)
        if self.outcome and self.have_stopped(self.launch["nodes"], now):
            self._conclude(self.outcome, now)
        verdict.pop("stall", None)  # A healthy job has neither key.
        verdict.pop("left_out", None)
        if self.stall and verdict["grace"] is None:
            verdict["stall"] = self.stall
        if self.strikes.left_out:
            verdict["left_out"] = dict(self.strikes.left_out)
        return verdict

    def gather(self, now: float) -> Collection[str]:
        """The members of the next attempt, once it may begin. The launch fails if they do not come."""
        launch, verdict, heartbeats = self.launch, self.verdict, self.heartbeats
        first, everyone = not verdict["attempt"], len(world.trainers(launch["nodes"]))
        needed = launch["min_nodes"] or everyone
        if preparing := self.in_phase(now, "preparing"):
            self.progressed_at = now
        limit = launch["join_timeout" if first else "recovery_timeout"]
        late = now - self.progressed_at > limit
        chosen = self.welcome(self.in_phase(now, "ready", "finished"))
        if late and self.count_trainers(chosen) < needed:  # A bad host is better than none.
            self.policy.readmit(launch["nodes"])
            chosen = self.welcome(self.in_phase(now, "ready", "finished"))
        missing = [
            h for h in self._useful(launch["nodes"]) if h not in chosen and h not in self.strikes.left_out
        ]
        # Just after an absence, the leader waits for a poll: a newer launch may have taken the missing nodes.
        is_unsure = now - heartbeats.returned_at < FRESH_SECONDS and heartbeats.stranded & {*missing}
        # A node with no failure to show has only had its preparation halted, and prepares again.
        unfit = {
            h: suspect for h in self.in_phase(now, "unfit") if (suspect := heartbeats.reports[h]["suspect"])
        }
        is_hopeless = first or sum(h not in unfit for h in world.trainers(launch["nodes"])) < needed
        is_enough = self.count_trainers(chosen) >= needed and self.host in chosen
        others = launch["nodes"].keys() - {self.host}
        may_resign = self.host in unfit and not is_hopeless and can_elect(verdict["voters"], others)
        if may_resign and can_elect(verdict["voters"], chosen):
            self.resigns = now - self.progressed_at > RESIGN_SECONDS
        elif may_resign and not late:
            verdict["detail"] = "waiting for the others to be ready to elect another leader"
        elif unfit and (is_hopeless or self.host in unfit):
            self.cause = next(iter(unfit.values()))["failure"]
            self.end("failed", describe(self.cause))
        elif unfenced := [host for host in verdict["nodes"] if self._may_train(host, now)]:
            verdict["detail"] = f"making sure that the workers have stopped on {listed(unfenced)}"
        elif is_enough and not self.quorum.holds(now):
            verdict["detail"] = (
                f"waiting for {listed(self.quorum.absent(now))}, as the others are no majority"
            )
        elif is_enough and (not (first or is_unsure) or not missing or late):
            return chosen
        elif late and not first and self.host in self.quorum.lagging(1):  # No poll has told of its term.
            self.fail(Fault([self.host], "unfit", CANNOT_WRITE))
        elif late:
            self.fail(heartbeats.explain_missing(missing, limit, now, lost=not first))
        elif first and preparing:
            verdict["detail"] = f"preparing on {listed(preparing)}"
        else:
            verdict["detail"] = f"waiting for {listed(missing or self.strikes.left_out)}"
            verdict["reason"] = "short_of_hosts"
        return ()

    def begin(self, chosen: Collection[str], now: float) -> None:
        nodes, verdict = dict(self.launch["nodes"]), self.verdict
        if self.host in self.strikes.left_out:  # It goes on as a coordinator.
            nodes[self.host] = {**nodes[self.host], "procs": 0, "node_rank": None}
        nodes, attempt = world.seat(nodes, chosen), self.next_attempt()
        if restarts := verdict["restarts"]:
            last: Restart = {**restarts[-1], "attempt": attempt, "members": world.trainers(nodes)}
            verdict["restarts"] = bounded([*restarts[:-1], last])
        verdict.update({"attempt": attempt, "nodes": nodes, "grace": None})
        self.progressed_at, self.stall, self.halted = now, None, set()

    def next_attempt(self) -> int:
        """A node may have stored a later attempt than this leader's, which an earlier one never committed."""
        return 1 + max(
            [self.verdict["attempt"], *(each["attempt"] for each in self.heartbeats.reports.values())]
        )

    def note_down_restart(self, cause: str, members: list[str], now: float) -> None:
        restart = Restart(attempt=self.next_attempt(), at=self.epoch + now, cause=cause, members=members)
        self.verdict["restarts"] = bounded([*self.verdict["restarts"], restart])

    def end(self, outcome: Outcome, detail: str, reason: Reason | None = None) -> None:
        self.outcome = outcome
        self.verdict.update({"grace": self.launch["stop_grace"], "detail": detail, "ending": True})
        self.verdict.pop("outcome", None)
        self.verdict.pop("reason", None)
        if outcome == "succeeded":
            self.verdict["outcome"] = outcome
        if reason:
            self.verdict["reason"] = reason

    def fail(self, fault: Fault) -> None:
        self.cause = fault.failure
        self.end("failed", str(fault))

    def in_phase(self, now: float, *phases: str) -> list[str]:
        return self.heartbeats.fresh(self._useful(self.launch["nodes"]), now, *phases)

    def welcome(self, hosts: list[str]) -> Collection[str]:
        """Those of these hosts that can form one world."""
        wanted = [host for host in hosts if host not in self.strikes.left_out or host == self.host]
        return self.heartbeats.connected(wanted, members=self.verdict["nodes"])

    def count_trainers(self, hosts: Collection[str]) -> int:
        nodes, left_out = self.launch["nodes"], self.strikes.left_out
        return sum(1 for host in hosts if nodes[host]["procs"] and host not in left_out)

    def have_stopped(self, hosts: Collection[str], now: float) -> bool:
        """As far as they are in touch. Only then are all their failures known."""
        fresh = (host for host in hosts if self.heartbeats.is_fresh(host, now))
        return all(self.heartbeats.reports[host]["phase"] in IDLE_PHASES for host in fresh)

    def _useful(self, hosts: Collection[str]) -> list[str]:
        """A coordinator that no longer leads has no part in an attempt. It only votes."""
        return [host for host in hosts if self.launch["nodes"][host]["procs"] or host == self.host]

    def _obey_stops(self, now: float) -> None:
        # A node that is told to stop does so at once, and its peers may fail before its report arrives.
        is_unexplained = self.outcome == "failed" and self.cause is None
        is_stranded = self.outcome == "succeeded" and not (self.is_committed or self.quorum.holds(now))
        if self.outcome is None or is_unexplained or is_stranded:
            stops = (report["stop"] for report in self.heartbeats.reports.values())
            if stop := next(filter(None, stops), None):
                self.end("stopped", stop["reason"], stop.get("code", "requested"))

    def _require_majority(self, now: float) -> None:
        """Fail if for job_recovery_timeout there is no majority, or it cannot store what is proposed."""
        holds, limit = self.quorum.holds(now), self.launch["recovery_timeout"] + FRESH_SECONDS
        has_changed, self._held = holds != self._held, holds
        if has_changed or (holds and self.is_committed) or self.outcome in ("failed", "stopped"):
            self._supported_at = now
        elif now - self._supported_at > limit and holds:
            lagging = self.quorum.lagging(self._proposed)
            hosts = [self.host] if self.host in lagging else lagging
            self.fail(Fault(hosts, "unfit", CANNOT_WRITE))
        elif now - self._supported_at > limit:
            message = f"lost, and the other hosts are no majority, so they may not go on alone. {ADVICE}"
            self.fail(self.heartbeats.account_for(self.quorum.absent(now), "no_majority", message))

    def _revise(self, before: Verdict, now: float) -> None:
        """Let the voters follow the nodes that are in touch, and number what a majority must store."""
        verdict, heartbeats = self.verdict, self.heartbeats
        if before["attempt"] and not self.outcome and self.quorum.committed >= verdict["revision"]:
            known = dict.fromkeys([*verdict["voters"][-1], *heartbeats.reports])
            present = [h for h in known if heartbeats.silence(h, now) <= self.launch["peer_timeout"]]
            verdict["voters"] = next_voters(verdict["voters"], present)
            self.quorum.count(verdict["voters"], now)
        is_decision = (verdict["attempt"], verdict.get("outcome")) != (
            before["attempt"],
            before.get("outcome"),
        )
        if is_decision or verdict["voters"] != before["voters"]:
            verdict["revision"] += 1
        # The first attempt need not wait: no node stands for election before it has heard of that one.
        if is_decision and (before["attempt"] or "outcome" in verdict):
            self._proposed = verdict["revision"]

    def _conclude(self, outcome: Outcome, now: float) -> None:
        if outcome == "succeeded" and not self.is_committed:
            return
        self.policy.conclude(now)
        self.verdict.update({"state": outcome, "failure": self.cause if outcome == "failed" else None})
        if outcome == "failed" and self._may_be_replaced(now):
            self.verdict["reason"] = "no_majority"
        elif outcome == "failed" and self.cause:
            self.verdict["reason"] = self.cause["reason"]

    def _may_be_replaced(self, now: float) -> bool:
        """Whether the nodes that are out of touch could have elected another leader, and be training."""
        is_needed = self.launch["min_nodes"] is None and self.launch["nodes"][self.host]["procs"]
        return bool(self.verdict["attempt"] and not is_needed and not self.quorum.holds(now))

    def _may_train(self, host: str, now: float) -> bool:
        """Whether a member of the last attempt could still have workers, or start them."""
        heartbeats, lease = self.heartbeats, self.launch["peer_timeout"]
        report = heartbeats.reports.get(host)
        if report and report["phase"] in (*IDLE_PHASES, "preparing"):
            # A node that has not begun the attempt might still do so, on a lease from before the halt.
            lapsed = heartbeats.heard[host] - self.halted_at > lease
            if report["attempt"] >= self.verdict["attempt"] or host in self.halted or lapsed:
                return False
        lease_end = heartbeats.heard[host] + lease if report else self._old_leases_end
        return now < lease_end + SHORT_GRACE_SECONDS + FENCE_MARGIN_SECONDS
