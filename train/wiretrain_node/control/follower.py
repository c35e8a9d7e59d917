"""One node's decisions about a launch, from what its leader says. Pure: time is an argument.

Every node has a follower, the leader's own included. Each answer from the leader renews the follower's
lease. A follower without a lease stops its workers, so the leader can count on that without hearing of it.
"""

from __future__ import annotations

from typing import NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.activity import Activity
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    FINAL_STATES,
    LEADERLESS,
    JobRecord,
    JobState,
    Launch,
    authority,
    blame,
    describe,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import (
    Phase,
    Report,
    Suspect,
    Verdict,
)

from ..health.stalls import chore_seconds
from .verdicts import ADVICE, IDLE_PHASES, LOST_LEADER, NODE_RESTARTED, SHORT_GRACE_SECONDS, verdict_of

STOP_PATIENCE_SECONDS = 5  # After a stop, a node waits so long for a silent leader to confirm it.


class Halt(NamedTuple):
    """Send the workers SIGTERM now, and SIGKILL after `grace` seconds."""

    grace: float
    why: Suspect | None = None  # Set if this node has decided it, and not the leader.
    for_good: bool = False  # The launch is ending, so its preparation stops as well.


class Follower:
    def __init__(self, launch: Launch, host: str, record: JobRecord, now: float) -> None:
        """A record with an attempt is one that an earlier supervisor has left."""
        self._launch, self._host, self._born = launch, host, now
        self._heard = verdict_of(record)
        self._leased_at: float | None = None
        self._leader_ends = False  # The leader itself has said that no attempt follows.
        self._refusal: str | None = None
        self._deaf_until = now  # When this node last resumed after standing still.
        self._attempt = record["attempt"]
        self._phase: Phase = "preparing"
        self._at_store = False
        self.activity: Activity | None = None  # The job keeps it up to date.
        self._stop: str | None = None
        self._suspect = self._blame(NODE_RESTARTED, now) if self._attempt else None

    @property
    def leader(self) -> str:
        return self._heard["office"]["leader"] if "office" in self._heard else self._launch["leader"]

    @property
    def leaders_address(self) -> str:
        return (self._heard.get("office") or self._launch["nodes"][self.leader])["address"]

    @property
    def is_idle(self) -> bool:
        return self._phase in IDLE_PHASES

    def heeds(self, verdict: Verdict) -> bool:
        return authority(verdict) >= authority(self._heard)

    def hear(self, verdict: Verdict | None, *, asked_at: float) -> None:
        """None confirms the last verdict.

        The lease counts from the question, not the answer, so it never outlasts the leader's own count.
        """
        if verdict and self._heard["state"] not in FINAL_STATES:
            self._heard, self._leader_ends = verdict, verdict["ending"]
        self._leased_at, self._refusal = asked_at, None

    def note_pause(self, now: float) -> None:
        """This node has stood still. That costs its lease, but is nothing to hold against the leader."""
        self._deaf_until = now

    def hear_refusal(self, reason: str) -> None:
        self._refusal = reason

    def observe(self, phase: Phase, *, at_store: bool = False, suspect: Suspect | None = None) -> None:
        """Take note of what the workers do."""
        self._phase, self._at_store, self._suspect = phase, at_store, suspect or self._suspect

    def give_up(self, reason: str, now: float) -> None:
        self.observe("unfit", suspect=self._blame(reason, now))

    def ask_to_stop(self, reason: str) -> None:
        self._stop = self._stop or reason

    def report(self, now: float, *, unreached: list[str], cut: list[str]) -> Report:
        report = Report(
            host=self._host,
            launch=self._launch["id"],
            attempt=self._attempt,
            phase=self._phase,
            at_store=self._at_store,
            stop=self._stop,
            suspect=self._suspect,
            unreached=unreached,
            cut=cut,
            clock=now,
        )
        if activity := self.activity:
            # Only a stall needs the stacks, and they are most of a report.
            workers = [w if w["still"] > 1 else w | {"stack": []} for w in activity["workers"]]
            report["activity"] = {**activity, "workers": workers}
        return report

    def verdict(self, now: float) -> Verdict:
        """The leader's last verdict, or this node's own while the leader is silent."""
        heard, leader, silence = self._heard, self.leader, self._silence(now)
        if heard["state"] in FINAL_STATES:
            return heard
        if self._stop:
            if silence < STOP_PATIENCE_SECONDS:
                return heard
            return {**heard, "state": "stopped", "ending": True, "detail": self._stop}
        if self._has_lease(now):
            return heard
        limit, what = self._patience()
        if min(silence, now - self._deaf_until) <= limit:
            state: JobState = "restarting" if heard["attempt"] else "starting"
            return {**heard, "state": state, "detail": f"{LEADERLESS} {leader}"}
        refusal = self._refusal and f"has refused the reports of {self._host} for {limit} s: {self._refusal}"
        failure = blame(leader, refusal or f"{what} {limit} s. {ADVICE}")
        self._heard = {
            **heard,
            "state": "failed",
            "ending": True,
            "detail": describe(failure),
            "failure": failure,
        }
        return self._heard

    def is_ending(self, verdict: Verdict) -> bool:
        return verdict["ending"] or self._stop is not None

    def halt(self, verdict: Verdict, now: float) -> Halt | None:
        """Whether the workers must stop, and how soon."""
        ending, lease = self.is_ending(verdict), self._launch["peer_timeout"]
        limit = chore_seconds(self._launch)
        if self._phase == "preparing" and self.activity and self.activity["idle"] > limit:
            message = f"its preparation has made no progress for {limit} s. See its log."
            return Halt(SHORT_GRACE_SECONDS, self._blame(message, now), for_good=True)
        # Even if this node has given up, an elastic job may go on without it.
        may_go_on = self._launch["min_nodes"] is not None and not self._leader_ends
        if not self._has_lease(now) and (may_go_on or verdict["state"] not in FINAL_STATES):
            # The leader counts the grace from the end of the lease, however late this node notices that.
            grace = max(0, lease + SHORT_GRACE_SECONDS - self._silence(now))
            return Halt(grace, self._blame(f"{LOST_LEADER} for {lease} s", now), for_good=ending)
        if ending:
            return Halt(self._launch["stop_grace"], for_good=True)
        if verdict["grace"] is not None:
            return Halt(verdict["grace"])
        if verdict["attempt"] > self._attempt:  # A node that was cut off may have missed the last halt.
            return Halt(SHORT_GRACE_SECONDS)
        return None

    def may_begin(self, verdict: Verdict, now: float) -> bool:
        """Whether to start the workers of the verdict's attempt."""
        return (
            verdict["attempt"] > self._attempt
            and verdict["grace"] is None
            and self._host in verdict["nodes"]
            and self._phase in ("ready", "finished")
            and self._has_lease(now)
            and not self.is_ending(verdict)
        )

    def begin(self, attempt: int) -> None:
        self._attempt, self._phase, self._suspect = attempt, "joining", None

    def _silence(self, now: float) -> float:
        return now - (self._born if self._leased_at is None else self._leased_at)

    def _has_lease(self, now: float) -> bool:
        return self._silence(now) <= self._launch["peer_timeout"]

    def _patience(self) -> tuple[int, str]:
        """How long the leader may be silent before this node ends the launch, and the words for that."""
        launch, heard = self._launch, self._heard
        if self._leased_at is None and not heard["attempt"]:
            return launch["join_timeout"], "never joined: not heard from in"
        may_restart = heard["restarts_left"] or heard["state"] == "restarting"
        return launch["peer_timeout"] + (launch["recovery_timeout"] if may_restart else 0), "silent for"

    def _blame(self, message: str, now: float) -> Suspect:
        return Suspect(failure=blame(self._host, message), doubt=0, at=now)
