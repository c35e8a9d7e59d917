"""A follower of a job with islands, which outlives its leader. Pure: time is an argument.

A node that misses its leader canvasses the others, and so does a leader that misses nodes. If those that have
lost the leader outnumber the rest, one of them takes over, in a new term. Whoever hears of a higher term
follows it. So there can be two leaders for a while, and that is safe: the islands go on from the weights of
the higher term, and the controller believes its records.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    FINAL_STATES,
    Islands,
    JobRecord,
    Launch,
    Office,
    authority,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Stance, Verdict

from .follower import Follower, Halt
from .heartbeats import FRESH_SECONDS
from .restart_island import FINISHED
from .verdicts import SHORT_GRACE_SECONDS

TURN_SECONDS = 9  # For which a node leaves the lead to each one before it. Two canvasses fit in that.
OUTLIVED = "another leader has taken the job over, and has ended it"  # A stop that is not passed on.


class IslandFollower(Follower):
    def __init__(self, launch: Launch, host: str, record: JobRecord, now: float) -> None:
        super().__init__(launch, host, record, now)
        self._backed_at = math.inf  # Since when enough others have lost the leader too.

    def hear(self, verdict: Verdict | None, *, asked_at: float) -> None:
        self._backed_at = math.inf
        super().hear(verdict, asked_at=asked_at)

    def verdict(self, now: float) -> Verdict:
        """A success that the leader has announced stands, although the leader is lost before the end."""
        islands = self._heard.get("islands", {}).values()
        is_won = (
            any(island["state"] == FINISHED for island in islands)
            and self._heard["state"] not in FINAL_STATES
        )
        if is_won and not self._has_lease(now):
            self._heard = {**self._heard, "state": "succeeded"}
        return super().verdict(now)

    def halt(self, verdict: Verdict, now: float) -> Halt | None:
        """An island trains on without a lease, as only a round can bring its work to another."""
        if self._phase == "preparing" or self.is_ending(verdict):
            return super().halt(verdict, now)
        is_over = verdict.get("lives", {}).get(self._host, math.inf) > self._attempt
        return Halt(SHORT_GRACE_SECONDS) if is_over else None

    def may_begin(self, verdict: Verdict, now: float) -> bool:
        return verdict.get("lives", {}).get(self._host, 0) > self._attempt and super().may_begin(verdict, now)

    def to_canvass(self, now: float) -> dict[str, str]:
        """The others' addresses, if its leader is silent."""
        nodes = (
            {**self._heard["nodes"], **self._launch["nodes"]} if self._silence(now) > FRESH_SECONDS else {}
        )
        return {host: node["address"] for host, node in nodes.items() if host != self._host}

    def stance(self, now: float) -> Stance:
        heard = self._heard
        is_lost = min(self._silence(now), now - self._deaf_until) > self._launch["peer_timeout"]
        stop = self._stop or (heard["detail"] if heard["state"] == "stopped" else None)
        return Stance(
            office=heard.get("office"),
            leads=self.leader == self._host,
            last_heard=heard if is_lost and "lives" in heard and not self.is_ending(heard) else None,
            stop=None if stop == OUTLIVED else stop,
        )

    def weigh(self, stances: Mapping[str, Stance], now: float) -> Verdict | None:
        """Act on a canvass. If this node is to lead, return the verdict to go on from."""
        for stance in stances.values():
            if stance["stop"]:
                self.ask_to_stop(stance["stop"])
            office = stance["office"]
            is_higher = office and authority(Islands(office=office)) > authority(self._heard)
            if office and is_higher and office["leader"] != self._host and not self._heard["ending"]:
                self._heard, self._deaf_until = {**self._heard, "office": office}, now
        backers = self._backers({**stances, self._host: self.stance(now)})
        self._backed_at = min(self._backed_at, now) if backers else math.inf
        if not backers:
            return None
        newest = max(backers.values(), key=lambda verdict: (authority(verdict), verdict["attempt"]))
        line = [host for host in _succession(newest) if host in backers]
        if self._host not in line or now - self._backed_at < TURN_SECONDS * line.index(self._host):
            return None
        address = newest["nodes"][self._host]["address"]
        office = Office(term=authority(newest)[0] + 1, leader=self._host, address=address)
        self._heard = {**newest, "office": office, "present": list(backers)}
        return self._heard

    def _backers(self, stances: Mapping[str, Stance]) -> dict[str, Verdict]:
        """Those that have lost the leader, if this node is among them and they are enough.

        A node that they all knew to be lost earlier does not count against them, so hosts can go one by one.
        """
        backers = {host: stance["last_heard"] for host, stance in stances.items() if stance["last_heard"]}
        counted = set(stances).union(*(verdict.get("present", ()) for verdict in backers.values()))
        is_led = any(
            stance["leads"] and stance["office"] == self._heard.get("office") for stance in stances.values()
        )
        is_most = len(backers) > max(1, len(counted) / 2)
        return backers if self._host in backers and is_most and not is_led else {}

    def _patience(self) -> tuple[int, str]:
        if not self._heard["attempt"]:
            return super()._patience()
        return self._launch["peer_timeout"] + self._launch["recovery_timeout"], "silent for"


def _succession(verdict: Verdict) -> list[str]:
    """The coordinator, and then the islands by their numbers."""
    nodes = verdict["nodes"]
    return sorted(nodes, key=lambda host: (nodes[host]["procs"] > 0, nodes[host]["node_rank"]))
