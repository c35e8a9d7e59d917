"""Which peer entries the tunnel should have, given the ones it has. Pure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import KEEPALIVE_SECONDS


@dataclass(frozen=True)
class LivePeer:
    endpoint: str | None
    allowed_ips: frozenset[str]
    keepalive: int
    handshake: int  # Unix time; 0 before the first.
    received: int
    sent: int


@dataclass(frozen=True)
class Entry:
    public_key: str
    next_key: str | None  # Staged by a rotation.
    allowed_ips: frozenset[str]
    endpoint: str | None  # Only for a new entry. A working one keeps the endpoint that it has roamed to.
    afresh: bool


def parse_dump(lines: list[str]) -> dict[str, LivePeer]:
    """Read the peer lines of `wg show wg0 dump`."""
    peers = {}
    for line in lines:
        key, _, endpoint, allowed, handshake, received, sent, keepalive = line.split("\t")
        peers[key] = LivePeer(
            endpoint=None if endpoint == "(none)" else endpoint,
            allowed_ips=frozenset(allowed.split(",")) - {"(none)"},
            keepalive=0 if keepalive == "off" else int(keepalive),
            handshake=int(handshake),
            received=int(received),
            sent=int(sent),
        )
    return peers


def wanted(chosen: list[Entry], live: Mapping[str, LivePeer]) -> list[Entry]:
    """Add the keys that a rotation has staged.

    A staged entry has no address until it shakes hands. That proves that the peer has switched,
    so the entry then takes the old one's place.
    """
    entries = []
    for entry in chosen:
        if entry.next_key is None:
            entries.append(entry)
        elif entry.next_key in live and live[entry.next_key].handshake:
            entries.append(replace(entry, public_key=entry.next_key))
        else:
            entries += [entry, replace(entry, public_key=entry.next_key, allowed_ips=frozenset())]
    return entries


def changes(entries: list[Entry], live: Mapping[str, LivePeer]) -> list[str]:
    """Arguments for `wg set` that bring the entries about."""
    # WireGuard would hold back the next handshake for 5 s, or 15 s in a session. A new entry sends it at
    # once.
    kept = {entry.public_key for entry in entries if not entry.afresh} & live.keys()
    arguments = [word for key in live.keys() - kept for word in ("peer", key, "remove")]
    for entry in entries:
        now = live[entry.public_key] if entry.public_key in kept else None
        if now is None or (now.allowed_ips, now.keepalive) != (entry.allowed_ips, KEEPALIVE_SECONDS):
            arguments += ["peer", entry.public_key, "allowed-ips", ",".join(sorted(entry.allowed_ips))]
            arguments += ["endpoint", entry.endpoint] if entry.endpoint and now is None else []
            arguments += ["persistent-keepalive", str(KEEPALIVE_SECONDS)]
    return arguments
