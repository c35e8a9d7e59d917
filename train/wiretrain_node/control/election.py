"""Chooses another leader when a launch has lost its own, much as Raft does.

A node without a leader polls the others. Once a majority has none either (the pre-vote), it stands in a new
term. Each node stores at most one vote in a term, and gives it only to a candidate that has stored all that
it has itself. So the winner knows every attempt that has begun, and any success that has been recorded.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import Participant, Term
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Voter

from .heartbeats import FRESH_SECONDS
from .quorum import Voters, can_elect

TURN_SECONDS = 4  # A node gives each one ahead of it in line so long to win, so that votes are rarely split.
POLL_SECONDS, POLLS_A_SECOND = 0.5, 100


def poll_seconds(nodes: int) -> float:
    """The time between two polls of each node. In a large job, an election's other times grow with it."""
    return max(POLL_SECONDS, nodes / POLLS_A_SECOND)


class Election:
    def __init__(self, host: str, vote: Term | None) -> None:
        self.vote = vote
        self._host = host
        self._peers: dict[str, tuple[Voter, float]] = {}
        self._latest, self._voted_at = 0, -math.inf  # The last term in which any node has voted, and when.
        self._backed_at = math.inf  # Since when a majority would vote for this node.

    @property
    def voted_in(self) -> int:
        return self.vote["term"] if self.vote else 0

    def hear(self, host: str, voter: Voter, now: float) -> None:
        self._peers[host] = voter, now

    def advance(
        self, own: Voter, heard: tuple[int, int], voters: Voters, nodes: Mapping[str, Participant], now: float
    ) -> Term | None:
        """Vote or stand if that is due, and return the term that this node has won.

        `own` is what it has stored. `heard` is the version of the verdict that it holds, which may be later.
        """
        fresh = max(FRESH_SECONDS, 2 * poll_seconds(len(nodes)))
        peers = {host: voter for host, (voter, at) in self._peers.items() if now - at < fresh}
        everyone = {**peers, self._host: own}
        latest = max((vote["term"] for voter in peers.values() if (vote := voter["vote"])), default=0)
        if latest > max(self._latest, self.voted_in, heard[0]):  # That candidate may have won already.
            self._latest, self._voted_at = latest, now
        free = {host: voter for host, voter in everyone.items() if voter["is_leaderless"]}
        backers = [host for host, voter in free.items() if _version(voter) <= _version(own)]
        is_backed = own["is_leaderless"] and can_elect(voters, backers)
        self._backed_at = min(self._backed_at, now) if is_backed else math.inf
        if not own["is_leaderless"]:
            return None
        is_standing = self.vote and self.vote["leader"] == self._host and self.voted_in > heard[0]
        if is_standing and can_elect(voters, [h for h in everyone if everyone[h]["vote"] == self.vote]):
            return self.vote
        candidates = [
            vote
            for host, voter in free.items()
            if (vote := voter["vote"]) and vote["leader"] == host and _version(voter) >= heard
            if vote["term"] > max(self.voted_in, heard[0], voter["term"]["term"])
        ]
        if candidates:
            self.vote, self._voted_at = max(candidates, key=lambda vote: vote["term"]), now
        elif is_backed and self._is_its_turn(free, nodes, now):
            terms = (
                term["term"] for each in everyone.values() for term in (each["term"], each["vote"]) if term
            )
            address = nodes[self._host]["address"]
            self.vote = Term(
                term=max(self.voted_in, heard[0], *terms) + 1, leader=self._host, address=address
            )
            self._voted_at = now
        return None

    def _is_its_turn(self, free: Mapping[str, Voter], nodes: Mapping[str, Participant], now: float) -> bool:
        """The line has fit nodes first, then the best informed, then the coordinator, then by rank."""

        def place(host: str) -> tuple[bool, list[int], int, str]:
            rank = nodes[host]["node_rank"] if host in nodes else len(nodes)
            version = [-number for number in _version(free[host])]
            return not free[host]["is_fit"], version, -1 if rank is None else rank, host

        turn = TURN_SECONDS * max(1, poll_seconds(len(nodes)))
        since = max(self._backed_at, self._voted_at + 2 * turn)
        return now - since >= turn * sorted(free, key=place).index(self._host)


def _version(voter: Voter) -> tuple[int, int]:
    return voter["term"]["term"], voter["revision"]
