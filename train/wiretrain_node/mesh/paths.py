"""Chooses the path to each peer. Pure: time is an argument, and others do the sending.

Only one thread ever touches a Paths: see `pathfinder.PathsThread`.

WireGuard accepts an address only from the entry that it is routed to, so both ends of a pair must choose
alike. They do, with no negotiation: a ping's round trip tests both directions, and all nodes try the
relays in one order.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from zlib import crc32

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import (
    WIREGUARD_OVERHEAD,
    Member,
    Membership,
    PathKind,
    PeerStatus,
    Sighting,
    Table,
    own_member,
    peers_of,
)

from . import endpoints
from .peering import Entry, LivePeer

PINGS_A_SECOND = 50  # In all. A small mesh pings each peer once a second.
DEAD_SECONDS = 8
DIAL_SECONDS = 2
SLOW_DIAL_SECONDS = 5  # Still within a NAT's memory of the last round, which punching needs.
EAGER_SECONDS = 60
STUBBORN_SECONDS = 10
MEASURE_SECONDS = 30
HELPERS = 16
RECENT_PINGS = 8
# Where the two ends see a path differently, the first of these names it.
DIRECT_KINDS: tuple[PathKind, ...] = ("lan", "direct", "punched")

# Which of the node's addresses a peer is dialled from. See detours.py.
Source = Literal["own", "spare on trial", "own again", "spare"]


class Route(NamedTuple):
    """All that the tunnel needs to know of one peer."""

    address: str
    entry: Entry
    is_direct: bool
    relay: str | None
    mtu: int
    rtt: float | None
    is_from_spare: bool


class Measurement(NamedTuple):
    """A path whose MTU is due to be measured."""

    address: str  # The peer's pulse address.
    rtt: float
    largest: int
    known: int | None


@dataclass
class Link:
    created_at: float
    reached_at: float  # When some path last existed.
    resolved: list[str] = field(default_factory=list)
    answered_at: float | None = None
    rtt: float | None = None
    recent_rtts: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_PINGS))
    seen_as: PathKind | None = None  # The kind of path that the peer takes this to be.
    live: LivePeer | None = None
    heard_at: float | None = None  # When anything last came from it, if only a handshake.
    last_good: str | None = None
    target: str | None = None
    dialled_at: float | None = None
    turn: int = 0
    source: Source = "own"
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
        self.own, self.peers, self.ipv6 = own_member(membership), peers_of(membership), ipv6
        self.helpers = [name for name in helpers(table) if name in self.peers]
        self.ping_seconds = max(1.0, len(self.peers) / PINGS_A_SECOND)
        self._dead_seconds = max(DEAD_SECONDS, 3 * self.ping_seconds)
        self.sightings: dict[str, Mapping[str, Sighting]] = dict(before.sightings) if before else {}
        kept: dict[str, Link] = (
            {before.peers[name]["address"]: link for name, link in before.links.items()} if before else {}
        )
        self.links: dict[str, Link] = {
            name: kept.get(m["address"]) or Link(now, now) for name, m in self.peers.items()
        }
        self._by_pulse_address = {
            endpoints.pulse_address(m["address"]): name for name, m in self.peers.items()
        }
        for name, member in self.peers.items():
            former, endpoint = before.peers.get(name) if before else None, member["endpoint"]
            if former is None or former["endpoint"] != endpoint:
                self.links[name].resolved = endpoints.literal(endpoint) if endpoint else []
                self.links[name].last_good = None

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
        return min(self.links[name].recent_rtts) if self.is_direct(name, now) else None

    def is_direct(self, name: str, now: float) -> bool:
        answered_at = self.links[name].answered_at
        return answered_at is not None and now - answered_at < self._dead_seconds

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
        """Whether to make a new entry for the peer. If so, `target` is the next endpoint to try."""
        link = self.links[name]
        if link.source == "spare on trial" and self.is_direct(name, now):
            # The outage may simply have ended. The own address is better, as it has the port that peers know.
            link.source, link.dialled_at = "own again", now
            link.answered_at = now - self._dead_seconds - 1
            return True
        if link.source == "own again" and self.is_direct(name, now):
            link.source = "own"
        if link.live is not None and not self._is_due(name, now):
            return False
        if link.source == "own again":
            link.source, link.dialled_at = "spare", now
            return True
        observed = [sighting["endpoint"] for sighting in self._witnesses(name, now).values()]
        options = endpoints.candidates(
            self.own,
            self.peers[name],
            resolved=link.resolved,
            observed=filter(None, observed),
            ipv6=self.ipv6,
        )
        if link.last_good:  # Most outages are short, so every second try uses the last good endpoint.
            options = [tried for other in options for tried in (link.last_good, other)] or [link.last_good]
        link.target = options[link.turn % len(options)] if options else None
        link.source = "spare on trial" if link.last_good and link.turn % 4 == 2 else "own"
        link.turn, link.dialled_at = link.turn + 1, now
        return True

    def choose(self, now: float, *, live: Mapping[str, LivePeer]) -> dict[str, Route]:
        """Choose each peer's path, given the tunnel's entries. A relayed peer's address goes to its relay."""
        holders = {address: entry for entry in live.values() for address in entry.allowed_ips}
        owned = {name: {f"{address}/32"} for address, name in self._by_pulse_address.items()}
        for name, (address,) in owned.items():
            self.observe(name, holders.get(address), now)
        for name, member in self.peers.items():
            owned[self.relay(name, now) or name].add(f"{member['address']}/32")
        return {name: self._route(name, frozenset(owned[name]), now) for name in self.peers}

    def pings(self) -> dict[str, PathKind]:
        return {address: self.kind(name) for address, name in self._by_pulse_address.items()}

    def hear_pong(self, now: float, *, address: str, rtt: float) -> bool:
        """Return whether this has found a direct path."""
        if (name := self._by_pulse_address.get(address)) is None:
            return False
        was_lost = not self.is_direct(name, now)
        self.answered(name, now, rtt=rtt)
        return was_lost

    def hear_ping(self, now: float, *, address: str, sees: PathKind | None) -> PathKind | None:
        """Return what to ping back with at once, if the peer is about to leave a relay that this end uses."""
        if (name := self._by_pulse_address.get(address)) is None:
            return None
        link = self.links[name]
        link.seen_as = sees
        if self.is_direct(name, now) or link.pinged_back_at >= now - DIAL_SECONDS:
            return None
        link.pinged_back_at = now
        return self.kind(name)

    def to_look_up(self, now: float) -> list[str]:
        return [
            member["endpoint"]
            for name, member in self.peers.items()
            if member["endpoint"] and not (self.is_direct(name, now) and self.links[name].resolved)
        ]

    def looked_up(self, now: float, *, found: Mapping[str, list[str]]) -> None:
        for name, link in self.links.items():
            link.resolved = found.get(self.peers[name]["endpoint"] or "") or link.resolved

    def to_ask(self, now: float) -> tuple[list[str], dict[str, str]]:
        """The lost peers, and the pulse addresses of the helpers to ask about them."""
        lost = [name for name in self.lost(now) if now - self.links[name].created_at > DIAL_SECONDS]
        able = [name for name in self.helpers if lost and self.is_direct(name, now)]
        return lost, {name: endpoints.pulse_address(self.peers[name]["address"]) for name in able}

    def asked(self, now: float, *, answers: Mapping[str, Mapping[str, Sighting] | None]) -> bool:
        """Return whether anything is new. A helper that gave no answer may be busy, so its last one holds."""
        before = self.sightings
        self.sightings = {h: before.get(h, {}) if seen is None else seen for h, seen in answers.items()}
        return self.sightings != before

    def to_measure(self, now: float, *, again: bool) -> list[Measurement]:
        period = 0 if again else MEASURE_SECONDS * self.ping_seconds
        widest = min(self.device_mtu, self.largest_mtu(self.own))
        links = ((address, name, self.links[name]) for address, name in self._by_pulse_address.items())
        return [
            Measurement(address, link.rtt or 0, min(widest, self.largest_mtu(self.peers[name])), link.mtu)
            for address, name, link in links
            if self.is_direct(name, now) and (link.measured_at is None or now - link.measured_at > period)
        ]

    def measured(self, now: float, *, address: str, mtu: int) -> None:
        if name := self._by_pulse_address.get(address):
            self.links[name].mtu, self.links[name].measured_at = mtu, now

    def path_mtu(self, name: str, now: float) -> int | None:
        if (relay := self.relay(name, now)) and (sighting := self._witnesses(name, now).get(relay)):
            return min(self.links[relay].mtu or self.table["mtu"], sighting["mtu"])
        return self.links[name].mtu

    def mtu(self, name: str, now: float) -> int:
        measured = self.path_mtu(name, now) if self.table["mtu_is_auto"] else None
        return min(self.device_mtu, measured or self.table["mtu"])

    def kind(self, name: str) -> PathKind:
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
        live = link.live
        path: PathKind = "relayed" if relay else "none"
        if self.is_direct(name, now):
            path = next(kind for kind in DIRECT_KINDS if kind in (self.kind(name), link.seen_as))
        return PeerStatus(
            path=path,
            relay=relay,
            endpoint=live.endpoint if live else None,
            mtu=self.mtu(name, now),
            path_mtu=self.path_mtu(name, now),
            heard_age_s=None if link.heard_at is None else round(now - link.heard_at),
            handshake_age_s=max(0, int(clock) - live.handshake) if live and live.handshake else None,
            received_bytes=live.received if live else 0,
            sent_bytes=live.sent if live else 0,
        )

    def _route(self, name: str, allowed_ips: frozenset[str], now: float) -> Route:
        member, afresh = self.peers[name], self.dial(name, now)
        return Route(
            address=member["address"],
            entry=Entry(
                public_key=str(member["public_key"]),
                next_key=member["next_public_key"],
                allowed_ips=allowed_ips,
                endpoint=self.links[name].target,
                afresh=afresh,
            ),
            is_direct=self.is_direct(name, now),
            relay=self.relay(name, now),
            mtu=self.mtu(name, now),
            rtt=self.least_rtt(name, now),
            is_from_spare=self.links[name].source.startswith("spare"),
        )

    def _witnesses(self, name: str, now: float) -> dict[str, Sighting]:
        """What the helpers that this node reaches directly know of a peer."""
        return {
            h: self.sightings[h][name]
            for h in self.helpers
            if name in self.sightings.get(h, ()) and self.is_direct(h, now)
        }

    def _is_due(self, name: str, now: float) -> bool:
        link = self.links[name]
        if self.is_direct(name, now):
            return False
        waited = now - (link.created_at if link.dialled_at is None else link.dialled_at)
        eager = now - (link.answered_at or link.created_at) < EAGER_SECONDS
        # Simultaneous handshakes cancel each other, so the two ends dial at different times.
        jitter = crc32(f"{self.own['address']} {name} {link.turn}".encode()) / 2**32
        if waited < (DIAL_SECONDS if eager else SLOW_DIAL_SECONDS) + jitter:
            return False
        # Starting afresh would also drop a handshake that the peer has just begun, or a link that is only
        # busy.
        overdue = min(waited, now - (link.answered_at or link.created_at) - DEAD_SECONDS) > STUBBORN_SECONDS
        return link.heard_at is None or now - link.heard_at > DIAL_SECONDS or overdue
