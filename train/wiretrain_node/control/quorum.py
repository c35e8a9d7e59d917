"""Whether a leader still has a majority behind it, and what that majority has stored.

A follower votes for no other leader until job_peer_timeout after the last answer that it has received, and
confirms each answer by sending its stamp back. A lease ends job_peer_timeout after the last time that a
majority has confirmed. So every lease that a leader has granted is over before another can be elected.

An election takes more than half of the voters. The leader needs only half, itself included, as the rest are
then too few to elect another. That lets the leader of two hosts go on alone.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Support

Voters = list[list[str]]
LONGEST_AGE = 1e6  # In place of infinity, which JSON lacks.


def can_elect(voters: Voters, hosts: Collection[str]) -> bool:
    return all(2 * sum(host in hosts for host in group) > len(group) for group in voters)


class Quorum:
    def __init__(self, leader: str, term: int, *, lease_seconds: float, now: float, clock: float) -> None:
        """`clock` is the time of day at `now`. Stamps follow it, so that those of an earlier boot are old."""
        self.committed = 0  # The last revision that a majority has stored.
        self._leader, self._term, self._lease_seconds = leader, term, lease_seconds
        self._born, self._epoch = now, clock - now
        self._confirmed: dict[str, float] = {}
        self._stored: dict[str, int] = {}
        self._dissenters: set[str] = set()  # They have voted in a later term, and so cannot confirm this one.
        self._voters: Voters = []
        self._confirmed_at = -math.inf  # By a majority.
        self._granted_at = now  # The start of the last lease. An earlier supervisor may just have given one.

    def hear(self, host: str, support: Support, now: float) -> None:
        at = support["stamp"] - self._epoch
        if support["vote"] > self._term:
            self._dissenters.add(host)
        if support["term"] == self._term >= support["vote"] and self._born - 0.01 <= at <= now + 0.01:
            self._confirmed[host] = max(at, self._confirmed.get(host, at))
            self._stored[host] = support["revision"]

    def assume_support(self, hosts: Collection[str], now: float) -> None:
        """No node votes before it has heard of the first attempt, so until then all of them count."""
        self._confirmed.update(dict.fromkeys(hosts, now))

    def count(self, voters: Voters, now: float) -> None:
        self._voters, self._confirmed[self._leader] = voters, now
        self._confirmed_at = self._reached_by_half(self._confirmed, -math.inf)
        stored = min(self._stored.get(self._leader, 0), self._reached_by_half(self._stored, 0))
        self.committed = max(self.committed, int(stored))

    def grant(self, host: str, support: Support, now: float) -> tuple[float, float]:
        """A lease's stamp and age.

        The follower that receives it supports this leader from then on. Among up to four voters these two are
        half, so the lease counts from now. Otherwise it counts from the last confirmation by a majority.
        """
        pair = {self._leader, host if support["vote"] <= self._term else self._leader}
        is_enough = self._voters and all(
            len(group) <= 4 and 2 * len(pair.intersection(group)) >= len(group) for group in self._voters
        )
        start = now if is_enough else self._confirmed_at
        self._granted_at = max(self._granted_at, start)
        return self._epoch + now, min(LONGEST_AGE, now - start)

    def holds(self, now: float) -> bool:
        return now - self._confirmed_at <= self._lease_seconds

    def has_lapsed(self, now: float) -> bool:
        """Whether all the leases that it has granted are over, so that this node may vote again."""
        return now - self._granted_at > self._lease_seconds

    def absent(self, now: float) -> list[str]:
        """The voters that have not confirmed this leader for the length of a lease, though they could."""
        since = now - self._lease_seconds
        return self._at_fault([h for h in self._everyone() if self._confirmed.get(h, -math.inf) < since])

    def lagging(self, revision: int) -> list[str]:
        """The voters that have not confirmed that they have stored it, though they could."""
        return self._at_fault([host for host in self._everyone() if self._stored.get(host, 0) < revision])

    def _at_fault(self, hosts: list[str]) -> list[str]:
        return [host for host in hosts if host not in self._dissenters] or hosts

    def _everyone(self) -> Collection[str]:
        return dict.fromkeys(host for group in self._voters for host in group)

    def _reached_by_half(self, values: Mapping[str, float], default: float) -> float:
        ranked = (sorted(values.get(host, default) for host in group) for group in self._voters)
        return min(group[len(group) // 2] for group in ranked)


def next_voters(voters: Voters, present: list[str]) -> Voters:
    """One step towards `present`, once the last is committed. As in Raft, both lists count in between."""
    if len(voters) > 1:
        return voters[1:]
    return voters if set(present) == set(voters[0]) else [voters[0], present]
