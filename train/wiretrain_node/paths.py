"""Chooses the path to each peer. Pure: time is an argument, and others do the sending.

WireGuard accepts an address only from the entry that it is routed to, so both ends of a pair must choose
alike. They do, with no negotiation: a ping's round trip tests both directions, and all nodes try the
relays in one order.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict
from zlib import crc32

from . import endpoints
from .formats import WIREGUARD_OVERHEAD, Member, Membership, PeerStatus, Table
from .peering import LivePeer

PINGS_A_SECOND = 50  # In all. A small mesh pings each peer once a second.
DEAD_SECONDS = 8
DIAL_SECONDS = 2
SLOW_DIAL_SECONDS = 5  # Still within a NAT's memory of the last round, which punching needs.
EAGER_SECONDS = 60
STUBBORN_SECONDS = 10
MEASURE_SECONDS = 30
HELPERS = 16
RECENT_PINGS = 8


class Sighting(TypedDict):
    """What a third node knows of a peer that it reaches directly."""

    endpoint: str | None
    mtu: int


@dataclass
class Link:
    created_at: float
    reached_at: float  # When some path last existed.
    resolved: list[str] = field(default_factory=list)
    answered_at: float | None = None
    rtt: float | None = None
    recent_rtts: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_PINGS))
    seen_as: str | None = None  # The kind of path that the peer takes this to be.
    live: LivePeer | None = None
    heard_at: float | None = None  # When anything last came from it, if only a handshake.
    last_good: str | None = None
    target: str | None = None
    dialled_at: float | None = None
    turn: int = 0
    pinged_back_at: float = 0
    mtu: int | None = None
    measured_at: float | None = None


def helpers(table: Table) -> list[str]:
    """The members that are asked about a lost peer, in the order in which they serve as relays."""

    def rank(name: str) -> tuple[int, bool, str]:
        member = table["members"][name]
        return [True, None, False].index(member["relay"]), member["endpoint"] is None, name

    return sorted((name for name, m in table["members"].items() if m["public_key"]), key=rank)[:HELPERS]


class Paths:
    def __init__(
        self, membership: Membership, now: float, *, ipv6: bool, before: Paths | None = None
    ) -> None:
        self.table = table = membership["table"]
        self.own = table["members"][membership["host"]]
        self.ipv6 = ipv6
        self.peers = {
            n: m for n, m in table["members"].items() if n != membership["host"] and m["public_key"]
        }
        self.helpers = [name for name in helpers(table) if name in self.peers]
        self.ping_seconds = max(1.0, len(self.peers) / PINGS_A_SECOND)
        self.sightings: dict[str, Mapping[str, Sighting]] = dict(before.sightings) if before else {}
        kept: dict[str, Link] = (
            {before.peers[name]["address"]: link for name, link in before.links.items()} if before else {}
        )
        self.links: dict[str, Link] = {
            name: kept.get(m["address"]) or Link(now, now) for name, m in self.peers.items()
        }

    @property
    def device_mtu(self) -> int:
        return self.largest_mtu(self.own) if self.table["mtu_is_auto"] else self.table["mtu"]

    def largest_mtu(self, member: Member) -> int:
        return member["uplink_mtu"] - WIREGUARD_OVERHEAD if member["uplink_mtu"] else self.table["mtu"]

    def observe(self, name: str, live: LivePeer | None, now: float) -> None:
        link = self.links[name]
        if live and live.received and (link.live is None or live.received != link.live.received):
            link.heard_at = now
        if live and link.answered_at is not None and now - link.answered_at < 2 * self.ping_seconds:
            if live.endpoint != link.last_good:
                link.measured_at = None
            link.last_good = link.target = live.endpoint
            link.turn = 0
        link.live = live
        if self.is_direct(name, now) or self.relay(name, now):
            link.reached_at = now

    def answered(self, name: str, now: float, *, rtt: float) -> None:
        link = self.links[name]
        if not self.is_direct(name, now):
            link.measured_at = None
        link.recent_rtts.append(rtt)
        link.answered_at, link.rtt = now, rtt

    def least_rtt(self, name: str, now: float) -> float | None:
        """Of the direct path. The least, as a full queue makes any path look long."""
        return min(self.links[name].recent_rtts.copy()) if self.is_direct(name, now) else None

    def is_direct(self, name: str, now: float) -> bool:
        answered_at = self.links[name].answered_at
        return answered_at is not None and now - answered_at < max(DEAD_SECONDS, 3 * self.ping_seconds)

    def lost(self, now: float) -> list[str]:
        return [name for name in self.links if not self.is_direct(name, now)]

    def out_of_reach(self, now: float, *, seconds: float) -> list[str]:
        """The peers to which no path at all has led for this long."""
        dead_for = max(0, seconds - DEAD_SECONDS)
        return [
            name
            for name in self.lost(now)
            if not self.relay(name, now) and now - self.links[name].reached_at > dead_for
        ]

    def relay(self, name: str, now: float) -> str | None:
        if self.is_direct(name, now):
            return None
        return next((h for h in self._witnesses(name, now) if self.peers[h]["relay"] is not False), None)

    def dial(self, name: str, now: float) -> bool:
        """Whether to start afresh at the link's `target`, which this moves on."""
        link = self.links[name]
        if link.live is not None and not self._is_due(name, now):
            return False
        observed = [sighting["endpoint"] for sighting in self._witnesses(name, now).values()]
        options = endpoints.candidates(
            self.own,
            self.peers[name],
            resolved=link.resolved,
            observed=filter(None, observed),
            ipv6=self.ipv6,
        )
        if link.last_good:  # Most losses are short outages, so it gets every other turn.
            options = [tried for other in options for tried in (link.last_good, other)] or [link.last_good]
        link.target = options[link.turn % len(options)] if options else None
        link.turn, link.dialled_at = link.turn + 1, now
        return True

    def to_measure(self, now: float, *, again: bool) -> list[str]:
        period = 0 if again else MEASURE_SECONDS * self.ping_seconds
        return [
            name
            for name, link in self.links.items()
            if self.is_direct(name, now) and (link.measured_at is None or now - link.measured_at > period)
        ]

    def path_mtu(self, name: str, now: float) -> int | None:
        if (relay := self.relay(name, now)) and (sighting := self._witnesses(name, now).get(relay)):
            return min(self.links[relay].mtu or self.table["mtu"], sighting["mtu"])
        return self.links[name].mtu

    def mtu(self, name: str, now: float) -> int:
        measured = self.path_mtu(name, now) if self.table["mtu_is_auto"] else None
        return min(self.device_mtu, measured or self.table["mtu"])

    def kind(self, name: str) -> str:
        link = self.links[name]
        endpoint = link.live.endpoint if link.live else None
        return endpoints.kind(self.own, self.peers[name], endpoint, resolved=link.resolved)

    def sightings_of(self, names: list[str], now: float) -> dict[str, Sighting]:
        return {
            name: Sighting(endpoint=self.links[name].last_good, mtu=self.links[name].mtu or self.table["mtu"])
            for name in names
            if name in self.links and self.is_direct(name, now)
        }

    def status(self, name: str, now: float, *, clock: float) -> PeerStatus:
        link, relay = self.links[name], self.relay(name, now)
        live: Any = link.live
        path = "relayed" if relay else "none"
        if self.is_direct(name, now):
            path = next(k for k in ("lan", "direct", "punched") if k in (self.kind(name), link.seen_as))
        return PeerStatus(
            path=path,
            relay=relay,
            endpoint=live and live.endpoint,
            mtu=self.mtu(name, now),
            path_mtu=self.path_mtu(name, now),
            heard_age_s=None if link.heard_at is None else round(now - link.heard_at),
            handshake_age_s=max(0, int(clock) - live.handshake) if live and live.handshake else None,
            received_bytes=live.received if live else 0,
            sent_bytes=live.sent if live else 0,
        )

    def _witnesses(self, name: str, now: float) -> dict[str, Sighting]:
        sightings = self.sightings  # Another thread replaces it.
        return {
            h: sightings[h][name]
            for h in self.helpers
            if name in sightings.get(h, ()) and self.is_direct(h, now)
        }

    def _is_due(self, name: str, now: float) -> bool:
        link = self.links[name]
        if self.is_direct(name, now):
            return False
        waited = now - (link.created_at if link.dialled_at is None else link.dialled_at)
        eager = now - (link.answered_at or link.created_at) < EAGER_SECONDS
        # Two handshakes that cross undo each other, so the two ends must not keep step.
        jitter = crc32(f"{self.own['address']} {name} {link.turn}".encode()) / 2**32
        if waited < (DIAL_SECONDS if eager else SLOW_DIAL_SECONDS) + jitter:
            return False
        # Starting afresh would also drop a handshake that the peer has just begun, or a link that is only
        # busy.
        overdue = min(waited, now - (link.answered_at or link.created_at) - DEAD_SECONDS) > STUBBORN_SECONDS
        return link.heard_at is None or now - link.heard_at > DIAL_SECONDS or overdue
