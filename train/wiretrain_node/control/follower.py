"""One node's decisions about its workers, from what its leader says.

Every node has a follower, the leader's own included. The leader's answers renew the follower's lease. Without
a lease it stops its workers, so the leader, and any later one, can count on that without hearing of it. Only
an island trains on, as nothing but a round brings its work to another.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.activity import Activity
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    FINAL_STATES,
    JobRecord,
    JobState,
    Launch,
    StopRequest,
    Term,
    blame,
    describe,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reasons import Reason
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import (
    Lease,
    Phase,
    Report,
    Suspect,
    Verdict,
)

from ..health.stalls import chore_seconds
from .verdicts import ADVICE, NODE_RESTARTED, SHORT_GRACE_SECONDS, verdict_of

STOP_PATIENCE_SECONDS = 5  # After a stop, a node waits so long for a silent leader to confirm it.
ELECTION_SECONDS = 6  # A job that cannot restart waits so long for a new leader to record its end.


class Halt(NamedTuple):
    """Send the workers SIGTERM now, and SIGKILL after `grace` seconds."""

    grace: float
    why: Suspect | None = None  # Set if this node has decided it, and not the leader.
    for_good: bool = False  # The launch is ending, so its preparation stops as well.


class Follower:
    def __init__(self, launch: Launch, host: str, record: JobRecord, now: float) -> None:
        """A record with an attempt is one that an earlier supervisor has left."""
        self._launch, self._host = launch, host
        self.heard = verdict_of(record)
        first = launch["leader"]
        self.first_term = Term(term=0, leader=first, address=launch["nodes"][first]["address"])
        self.leader = self.term  # A poll may tell of a later one before any verdict of its arrives.
        self.stamp = 0.0  # Of the last lease.
        self.phase: Phase = "preparing"
        self.activity: Activity | None = None  # The job keeps it up to date.
        self._leased_at, self._is_committed = -math.inf, False
        self._answered_at, self._was_answered = now, False
        self._listening_since = now  # When it last got a new leader, or resumed after standing still.
        self._leader_ends = False  # The leader itself has said that no attempt follows.
        self._refusal: str | None = None
        self._attempt, self._at_store = record["attempt"], False
        self._stop: StopRequest | None = None
        self._suspect = self._blame("node_restarted", NODE_RESTARTED, now) if self._attempt else None

    @property
    def term(self) -> Term:
        """Of the verdict that it holds."""
        return self.heard.get("office", self.first_term)

    def hear(self, lease: Lease, *, asked_at: float, now: float) -> None:
        """The lease counts from the question, not the answer, so it never outlasts the leader's own count."""
        if (verdict := lease["verdict"]) and self.heard["state"] not in FINAL_STATES:
            self.heard, self._leader_ends = verdict, verdict["ending"]
            self.follow(self.term, now)
        self._leased_at = max(self._leased_at, asked_at - lease["age"])
        self.stamp, self._is_committed = lease["stamp"], lease["is_committed"]
        self._answered_at, self._was_answered, self._refusal = now, True, None

    def follow(self, term: Term, now: float) -> None:
        if term["term"] > self.leader["term"]:
            self.leader, self._listening_since = term, now

    def hear_of_end(self, record: JobRecord) -> None:
        """Another node has told how a leader has ended the launch."""
        if self.heard["state"] not in FINAL_STATES:
            self.heard, self._leader_ends = verdict_of(record), True

    def note_pause(self, now: float) -> None:
        """This node has stood still. That costs its lease, but is nothing to hold against the leader."""
        self._listening_since = now

    def hear_refusal(self, reason: str) -> None:
        self._refusal = reason

    def observe(self, phase: Phase, *, at_store: bool = False, suspect: Suspect | None = None) -> None:
        """Take note of what the workers do."""
        self.phase, self._at_store, self._suspect = phase, at_store, suspect or self._suspect

    def give_up(self, message: str, now: float) -> None:
        self.observe("unfit", suspect=self._blame("unfit", message, now))

    def ask_to_stop(self, request: StopRequest) -> None:
        self._stop = self._stop or request

    def report(self, now: float, *, unreached: list[str], cut: list[str]) -> Report:
        report = Report(
            host=self._host,
            launch=self._launch["id"],
            attempt=self._attempt,
            phase=self.phase,
            at_store=self._at_store,
            stop=self._stop,
            suspect=self._suspect,
            unreached=unreached,
            cut=cut,
            clock=now,
        )
        if activity := self.activity:
            # Only a stall needs the stacks and the groups, and they are most of a report.
            workers = [w if w["still"] > 1 else w | {"stack": [], "groups": {}} for w in activity["workers"]]
            report["activity"] = {**activity, "workers": workers}
        return report

    def verdict(self, now: float) -> Verdict:
        """The leader's last verdict, or this node's own while the leader is silent."""
        heard, stop, silence = self.heard, self._stop, now - self._answered_at
        patience = STOP_PATIENCE_SECONDS if stop else self._launch["peer_timeout"]
        if heard["state"] in FINAL_STATES or silence <= patience:
            return heard
        if "outcome" in heard and self._is_committed:
            self.heard = {**heard, "state": heard["outcome"]}
        elif stop:
            reason = stop.get("code", "requested")
            return {**heard, "state": "stopped", "ending": True, "detail": stop["reason"], "reason": reason}
        elif not self._gives_up(now):
            state: JobState = "restarting" if heard["attempt"] else "starting"
            detail = f"waiting for the leader, {self.leader['leader']}"
            return {**heard, "state": state, "detail": detail, "reason": "leaderless"}
        return self.heard

    def is_ending(self, verdict: Verdict) -> bool:
        return verdict["ending"] or self._stop is not None

    def lease_left(self, now: float) -> float:
        return self._leased_at + self._launch["peer_timeout"] - now

    def silence(self, now: float) -> float:
        """For how long this node has listened for its leader in vain."""
        return now - max(self._answered_at, self._listening_since)

    def halt(self, verdict: Verdict, now: float) -> Halt | None:
        """Whether the workers must stop, and how soon."""
        launch, ending, limit = self._launch, self.is_ending(verdict), chore_seconds(self._launch)
        if self.phase == "preparing" and self.activity and self.activity["idle"] > limit:
            message = f"its preparation has made no progress for {limit} s. See its log."
            return Halt(SHORT_GRACE_SECONDS, self._blame("unfit", message, now), for_good=True)
        needs_lease = self.phase != "preparing" and "islands" not in launch
        # Even if this node has given up, an elastic job may go on without it.
        may_go_on = launch["min_nodes"] is not None and not self._leader_ends
        if needs_lease and not self._has_lease(now) and (may_go_on or verdict["state"] not in FINAL_STATES):
            # The leader counts the grace from the end of the lease, however late this node notices that.
            grace = max(0, SHORT_GRACE_SECONDS + self.lease_left(now))
            why = self._blame("lease_expired", f"lost the leader for {launch['peer_timeout']} s", now)
            return Halt(grace if may_go_on or self._may_restart() else launch["stop_grace"], why, ending)
        if ending:
            return Halt(launch["stop_grace"], for_good=True)
        if verdict["grace"] is not None:
            return Halt(verdict["grace"])
        if self._incarnation(verdict) > self._attempt:  # A node that was cut off may have missed the halt.
            return Halt(SHORT_GRACE_SECONDS)
        return None

    def is_due(self, verdict: Verdict, now: float) -> bool:
        """Whether the verdict wants this node's workers started."""
        return (
            self._attempt < self._incarnation(verdict) < math.inf
            and verdict["grace"] is None
            and self._host in verdict["nodes"]
            and self.phase in ("ready", "finished")
            and self._has_lease(now)
            and not self.is_ending(verdict)
        )

    def may_begin(self, verdict: Verdict, now: float) -> bool:
        return self.is_due(verdict, now) and self._is_committed and verdict is self.heard

    def begin(self, attempt: int) -> None:
        self._attempt, self.phase, self._suspect = attempt, "joining", None

    def _incarnation(self, verdict: Verdict) -> float:
        """The attempt from which this node's workers should be. An island that is left out has none."""
        return verdict["lives"].get(self._host, math.inf) if "lives" in verdict else verdict["attempt"]

    def _has_lease(self, now: float) -> bool:
        return self.lease_left(now) >= 0

    def _may_restart(self) -> bool:
        return bool(
            self.heard["restarts_left"] or self.heard["state"] == "restarting" or "lives" in self.heard
        )

    def _gives_up(self, now: float) -> bool:
        """Fail the launch if the leader has been silent for too long, and no other has taken its place."""
        launch, heard, what = self._launch, self.heard, "silent for"
        limit = launch["peer_timeout"] + (launch["recovery_timeout"] if self._may_restart() else 0)
        if not (self._was_answered or heard["attempt"]):
            limit, what = launch["join_timeout"], "never joined: not heard from in"
        can_elect = heard["attempt"] and len(heard.get("voters", [[]])[-1]) > 2
        if self.silence(now) <= limit + (ELECTION_SECONDS if can_elect else 0):
            return False
        refusal = self._refusal and f"has refused the reports of {self._host} for {limit} s: {self._refusal}"
        failure = blame(self.leader["leader"], "silent", refusal or f"{what} {limit} s. {ADVICE}")
        self.heard = {**heard, "state": "failed", "ending": True, "reason": "silent"}
        self.heard.update({"detail": describe(failure), "failure": failure})
        return True

    def _blame(self, reason: Reason, message: str, now: float) -> Suspect:
        return Suspect(failure=blame(self._host, reason, message), doubt=0, at=now)
