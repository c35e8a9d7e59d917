"""Which peer entries the tunnel should have, given the ones it has. Pure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .wgconf import KEEPALIVE_SECONDS, Peer

# A link in use shakes hands every 120 s, and the keepalive keeps every link in use.
STALE_SECONDS = 120 + KEEPALIVE_SECONDS + 15


@dataclass(frozen=True)
class LivePeer:
    endpoint: str | None
    allowed_ips: str
    keepalive: int
    handshake: int  # Unix time; 0 before the first.
    received: int
    sent: int


def parse_dump(lines: list[str]) -> dict[str, LivePeer]:
    """Read the peer lines of `wg show wg0 dump`."""
    peers = {}
    for line in lines:
        key, _, endpoint, allowed, handshake, received, sent, keepalive = line.split("\t")
        peers[key] = LivePeer(
            endpoint=None if endpoint == "(none)" else endpoint,
            allowed_ips="" if allowed == "(none)" else allowed,
            keepalive=0 if keepalive == "off" else int(keepalive),
            handshake=int(handshake),
            received=int(received),
            sent=int(sent),
        )
    return peers


def wanted(
    configured: tuple[Peer, ...], staged: Mapping[str, str], live: Mapping[str, LivePeer]
) -> list[Peer]:
    """Add the keys that a rotation has staged (current key -> next key).

    A staged entry has no address until it shakes hands. That proves that the peer has switched,
    so the entry then takes the old one's place.
    """
    peers = []
    for peer in configured:
        next_key = staged.get(peer.public_key)
        if next_key is None:
            peers.append(peer)
        elif next_key in live and live[next_key].handshake:
            peers.append(Peer(next_key, peer.allowed_ips, peer.endpoint))
        else:
            # A peer behind NAT is found only where its current key was last heard from.
            heard_at = live[peer.public_key].endpoint if peer.public_key in live else None
            peers += [peer, Peer(next_key, "", heard_at or peer.endpoint)]
    return peers


def changes(peers: list[Peer], live: Mapping[str, LivePeer]) -> list[str]:
    """Arguments for `wg set` that bring about `peers`, endpoints apart."""
    arguments = []
    for peer in peers:
        now = live.get(peer.public_key)
        if now is None or (now.allowed_ips, now.keepalive) != (peer.allowed_ips, KEEPALIVE_SECONDS):
            arguments += ["peer", peer.public_key, "allowed-ips", peer.allowed_ips]
            arguments += ["persistent-keepalive", str(KEEPALIVE_SECONDS)]
    for key in live.keys() - {peer.public_key for peer in peers}:
        arguments += ["peer", key, "remove"]
    return arguments


def to_dial(peers: list[Peer], live: Mapping[str, LivePeer], now: float) -> list[Peer]:
    """The peers to point at their configured endpoint. A working link keeps the one it has roamed to."""
    return [
        peer
        for peer in peers
        if peer.endpoint
        and (peer.public_key not in live or now - live[peer.public_key].handshake > STALE_SECONDS)
    ]
