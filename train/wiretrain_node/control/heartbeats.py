"""What the leader has heard from each node, and which nodes that leaves in touch. Pure."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.activity import Activity
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import Failure, blame
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reasons import Reason
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Report

from .verdicts import ADVICE

FRESH_SECONDS = 5  # A node that has been silent for longer is not counted on.


class Fault(NamedTuple):
    """One failure on any number of hosts."""

    hosts: list[str]
    reason: Reason
    message: str

    @property
    def failure(self) -> Failure:
        return blame(self.hosts[0], self.reason, self.message)

    def __str__(self) -> str:
        return f"{listed(self.hosts)}: {self.message}"


class Heartbeats:
    def __init__(self, leader: str, now: float) -> None:
        self.reports: dict[str, Report] = {}
        self.heard: dict[str, float] = {}
        self.back_at: dict[str, float] = {}  # When a node last reported after a silence.
        self.returned_at, self.returned_in = now, 0  # When the leader's own last absence ended.
        self.stranded: set[str] = set()  # The nodes that lost their leases through that absence.
        self.gave_up: dict[str, Failure] = {}  # The nodes that have stopped waiting for some leader.
        self._leader, self._born, self._absence = leader, now, ""

    def hear(self, report: Report, now: float) -> None:
        host = report["host"]
        if self.silence(host, now) >= FRESH_SECONDS:
            self.back_at[host] = now
        self.reports[host], self.heard[host] = report, now
        self.gave_up.pop(host, None)

    def silence(self, host: str, now: float) -> float:
        return now - self.heard.get(host, self._born)

    def is_fresh(self, host: str, now: float) -> bool:
        return host in self.reports and self.silence(host, now) < FRESH_SECONDS

    def fresh(self, hosts: Iterable[str], now: float, *phases: str) -> list[str]:
        return [host for host in hosts if self.is_fresh(host, now) and self.reports[host]["phase"] in phases]

    def activities(self, hosts: Collection[str], now: float, *, steady_for: float) -> dict[str, Activity]:
        """Of all these nodes, or of none if a link or a silence could explain why they wait."""
        found = {
            host: report["activity"]
            for host in hosts
            if "activity" in (report := self.reports[host])
            and self.silence(host, now) < FRESH_SECONDS
            and now - self.back_at.get(host, -math.inf) > steady_for
            and not any(peer in hosts for peer in report["unreached"])
        }
        return found if len(found) == len(hosts) else {}

    def strand(self, hosts: Collection[str], absence: str, now: float, attempt: int) -> None:
        self.stranded.update(hosts)
        self.stranded.discard(self._leader)
        self._absence, self.returned_at, self.returned_in = absence, now, attempt

    def inherit(self, earlier: Heartbeats) -> None:
        """A leader that is elected again still answers for its absence in the last term."""
        self.strand(earlier.stranded, earlier._absence, earlier.returned_at, earlier.returned_in)

    def account_for(self, hosts: list[str], reason: Reason, message: str) -> Fault:
        """Whom to blame for lost contact with these hosts. It is a leader, if that was away itself."""
        victims = {h: why for h in hosts if (why := self.gave_up.get(h)) and why["host"] != self._leader}
        if others := [host for host in hosts if host not in self.stranded and host not in victims]:
            return Fault(others, reason, message)
        for why in victims.values():
            return Fault(
                [why["host"]], reason, f"was away for so long that {listed(victims)} gave up waiting."
            )
        message = f"{self._absence}, and lost touch with {listed(hosts)}. {ADVICE}"
        return Fault([self._leader], reason, message)

    def explain_missing(self, missing: list[str], limit: int, now: float, *, lost: bool) -> Fault:
        """Whom to blame, and why, when these have not been there to gather."""
        silent = [host for host in missing if not self.is_fresh(host, now)]
        # A node that has only just come back is to blame, and not a peer that has no path to it yet.
        silent = silent or [host for host, at in self.back_at.items() if now - at < FRESH_SECONDS]
        if not silent:
            unreached = listed(self.reports[missing[0]]["unreached"]) or "a peer"
            return self.account_for(missing[:1], "no_path", f"no path to {unreached} in {limit} s.")
        if lost:
            return self.account_for(silent, "silent", f"lost, and not back in {limit} s. {ADVICE}")
        return self.account_for(
            silent, "silent", f"never joined: not heard from in {limit} s. Check its node and its link."
        )

    def cut_link(self, hosts: list[str], now: float) -> tuple[str, str] | None:
        """The node that lacks the most paths, and a peer that it cannot reach.

        A node that has only just come back does not count, as its paths take a moment.
        """
        steady = dict.fromkeys(
            host
            for host in hosts
            if self.silence(host, now) < FRESH_SECONDS < now - self.back_at.get(host, -math.inf)
        )
        cut = [(a, b) for a in steady for b in self.reports[a]["cut"] if b in steady]
        ends = Counter(host for pair in cut for host in pair if host != self._leader)
        for worst, _ in ends.most_common(1):
            return worst, next(a if b == worst else b for a, b in cut if worst in (a, b))
        return None

    def connected(self, hosts: list[str], *, members: Collection[str]) -> Collection[str]:
        """Leave out nodes until a path joins each pair: never the leader, and newcomers before `members`."""
        kept = dict.fromkeys(hosts)
        lacks: defaultdict[str, Counter[str]] = defaultdict(Counter)
        broken = ((a, b) for a in kept for b in self.reports[a]["unreached"] if b in kept)
        for a, b in broken:
            lacks[a][b] += 1
            lacks[b][a] += 1
        ends = {host: sum(peers.values()) for host, peers in lacks.items() if host != self._leader}
        while ends := {host: count for host, count in ends.items() if count and host in kept}:
            worst = max(ends, key=lambda host: (ends[host], host not in members, host))
            del kept[worst]
            for peer in lacks[worst].keys() & ends.keys():
                ends[peer] -= lacks[worst][peer]
        return kept
