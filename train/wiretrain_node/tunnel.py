"""Keeps the firewall, wg0 and its peers as the host's files describe them."""

from __future__ import annotations

import logging
import threading
import time
from contextlib import suppress
from typing import Any

from . import device, firewall, peering, protocol, system, wgconf
from .commands import CommandError
from .formats import INTERFACE, Membership
from .state import StateDir, WiretrainError, read_document

log = logging.getLogger(__name__)

CHECK_SECONDS = 2.0
ROTATION_CHECK_SECONDS = 0.2  # Traffic from a peer that has switched keys is lost until the next check.
REDIAL_SECONDS = 10.0


class Tunnel:
    def __init__(self, state: StateDir) -> None:
        self.membership: Membership | None = None
        self._state = state
        self._lock = threading.Lock()
        self._loaded: list[int] = []
        self._config: wgconf.Config | None = None
        self._implementation: str | None = None
        self._error: str | None = None
        self._peers: list[wgconf.Peer] = []
        self._live: dict[str, peering.LivePeer] = {}
        self._dialled: dict[wgconf.Peer, float] = {}

    def keep(self) -> None:
        while True:
            self.reconcile()
            rotating = any(not peer.allowed_ips for peer in self._peers)
            time.sleep(ROTATION_CHECK_SECONDS if rotating else CHECK_SECONDS)

    def reconcile(self) -> None:
        with self._lock:
            try:
                self._converge(*self._load())
            except (WiretrainError, OSError) as error:
                if str(error) != self._error:
                    log.error("tunnel: %s", error)
                self._error = str(error)
            else:
                self._error = None

    def keep_rotating(self) -> None:
        """Switch to a staged private key as soon as every peer is ready to hear from it."""
        while True:
            time.sleep(1)
            with suppress(WiretrainError, OSError):  # A peer is away; the switch waits for it.
                if self._state.next_key.exists() and self._peers_accept_next_key():
                    self._state.next_key.replace(self._state.key)
                    log.info("tunnel: switched to the next key")
                    self.reconcile()

    def accepts(self, public_key: str) -> bool:
        return public_key in self._live

    def status(self) -> dict[str, Any]:
        members = self.membership["table"]["members"] if self.membership else {}
        by_address = {peer.allowed_ips: peer for peer in self._live.values()}
        peers = {
            host: {
                "endpoint": peer.endpoint,
                "handshake_age_s": max(0, int(time.time()) - peer.handshake) if peer.handshake else None,
                "received_bytes": peer.received,
                "sent_bytes": peer.sent,
            }
            for host, member in members.items()
            if (peer := by_address.get(f"{member['address']}/32"))
        }
        return {"implementation": self._implementation, "error": self._error, "peers": peers}

    def _load(self) -> tuple[wgconf.Config, Membership]:
        stamps = [path.stat().st_mtime_ns for path in (self._state.config, self._state.members)]
        if stamps != self._loaded or self._config is None or self.membership is None:
            try:
                config = wgconf.parse(self._state.config.read_text())
            except (KeyError, ValueError) as error:
                raise WiretrainError(f"wg0.conf is damaged ({error!r}). Run provision.yml.") from error
            firewall.apply(config)  # First, so that there never is a tunnel without it.
            membership: Membership = read_document(self._state.members)
            self._config, self.membership, self._loaded = config, membership, stamps
        return self._config, self.membership

    def _converge(self, config: wgconf.Config, membership: Membership) -> None:
        self._implementation = device.ensure(config)
        interface, *lines = system.run("wg", "show", INTERFACE, "dump").splitlines()
        private_key, _, port, _ = interface.split("\t")
        if private_key != self._state.key.read_text().strip():
            system.run("wg", "set", INTERFACE, "private-key", str(self._state.key))
        if int(port) != config.port:
            system.run("wg", "set", INTERFACE, "listen-port", str(config.port))

        self._live = live = peering.parse_dump(lines)
        staged = {
            member["public_key"]: member["next_public_key"]
            for member in membership["table"]["members"].values()
            if member["public_key"] and member["next_public_key"]
        }
        self._peers = peering.wanted(config.peers, staged, live)
        # Before the keepalive is set: that starts a handshake, and a failed one is retried only after 5 s.
        self._dial(peering.to_dial(self._peers, live, time.time()))
        if arguments := peering.changes(self._peers, live):
            system.run("wg", "set", INTERFACE, *arguments)

    def _dial(self, peers: list[wgconf.Peer]) -> None:
        now = time.monotonic()
        self._dialled = {peer: at for peer, at in self._dialled.items() if now - at < REDIAL_SECONDS}
        for peer in peers:
            if peer in self._dialled and peer.public_key in self._live:
                continue
            self._dialled[peer] = now
            try:  # One at a time, so that a name that does not resolve costs only its own link.
                system.run("wg", "set", INTERFACE, "peer", peer.public_key, "endpoint", str(peer.endpoint))
            except CommandError as error:
                log.warning("tunnel: %s", error)

    def _peers_accept_next_key(self) -> bool:
        if self.membership is None:
            return False
        host, members = self.membership["host"], self.membership["table"]["members"]
        key = system.run("wg", "pubkey", stdin=self._state.next_key.read_text()).strip()
        return members[host]["next_public_key"] == key and all(
            protocol.ask(member["address"], {"op": "accepts", "key": key})["accepts"]
            for name, member in members.items()
            if name != host and member["public_key"]
        )
