"""Keeps the firewall, wg0, its peers and its routes as the host's files and the chosen paths have them."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import congestion, device, firewall, peering, protocol, pulse, system, wgconf
from .formats import INTERFACE, Membership
from .pathfinder import Pathfinder
from .paths import Paths
from .state import StateDir, WiretrainError, read_document

log = logging.getLogger(__name__)

CHECK_SECONDS = 5.0
SEARCH_CHECK_SECONDS = 1.0
ROTATION_CHECK_SECONDS = 0.2  # Traffic from a peer that has switched keys is lost until the next check.


class Tunnel:
    def __init__(self, state: StateDir) -> None:
        self.membership: Membership | None = None
        self._news = threading.Event()
        self.pathfinder = Pathfinder(self._news)
        self._state = state
        self._lock = threading.Lock()
        self._loaded: list[int] = []
        self._config: wgconf.Config | None = None
        self._implementation: str | None = None
        self._error: str | None = None
        self._pause = CHECK_SECONDS
        self._live: dict[str, peering.LivePeer] = {}
        self._logged: dict[str, str] = {}

    @property
    def loops(self) -> list[Callable[[], None]]:
        return [self._keep, self._keep_rotating, *self.pathfinder.loops]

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

    def accepts(self, public_key: str) -> bool:
        return public_key in self._live

    def status(self) -> dict[str, Any]:
        paths, now, clock = self.pathfinder.paths, time.monotonic(), time.time()
        return {
            "implementation": self._implementation,
            "error": self._error,
            "ipv6": bool(paths and paths.ipv6),
            "peers": {name: paths.status(name, now, clock=clock) for name in paths.peers} if paths else {},
        }

    def _keep(self) -> None:
        while True:
            self._news.clear()
            self.reconcile()
            time.sleep(0.1)  # News comes in bursts.
            self._news.wait(self._pause)

    def _keep_rotating(self) -> None:
        """Switch to a staged private key as soon as every peer is ready to hear from it."""
        while True:
            time.sleep(1)
            with suppress(WiretrainError, OSError):  # A peer is away; the switch waits for it.
                if self._state.next_key.exists() and self._peers_accept_next_key():
                    self._state.next_key.replace(self._state.key)
                    log.info("tunnel: switched to the next key")
                    self.reconcile()

    def _load(self) -> tuple[wgconf.Config, Paths]:
        stamps = [path.stat().st_mtime_ns for path in (self._state.config, self._state.members)]
        paths = self.pathfinder.paths
        if stamps != self._loaded or self._config is None or paths is None:
            try:
                config = wgconf.parse(self._state.config.read_text())
            except (KeyError, ValueError) as error:
                raise WiretrainError(f"wg0.conf is damaged ({error!r}). Run provision.yml.") from error
            membership: Membership = read_document(self._state.members)
            relays = membership["table"]["members"][membership["host"]]["relay"] is not False
            firewall.apply(config, relays=relays)  # First, so that there never is a tunnel without it.
            paths = self.pathfinder.adopt(membership)
            self._config, self.membership, self._loaded = config, membership, stamps
            self._news.set()
        return self._config, paths

    def _converge(self, config: wgconf.Config, paths: Paths) -> None:
        tuning = read_document(self._state.tuning) or {}
        self._implementation = device.ensure(config, mtu=paths.device_mtu, batch=tuning.get("batch", False))
        interface, *lines = system.run("wg", "show", INTERFACE, "dump").splitlines()
        private_key, _, port, _ = interface.split("\t")
        if private_key != self._state.key.read_text().strip():
            system.run("wg", "set", INTERFACE, "private-key", str(self._state.key))
        if int(port) != config.port:
            system.run("wg", "set", INTERFACE, "listen-port", str(config.port))

        self._live, now = peering.parse_dump(lines), time.monotonic()
        setting = tuning.get("congestion_control", "host")
        device.ensure_routes(
            config, {m["address"]: _metrics(paths, name, now, setting) for name, m in paths.peers.items()}
        )
        entries = peering.wanted(self._choose(config, paths, now), self._live)
        if arguments := peering.changes(entries, self._live):
            system.run("wg", "set", INTERFACE, *arguments)
        self._pause = SEARCH_CHECK_SECONDS if paths.lost(now) else CHECK_SECONDS
        if any(not entry.allowed_ips for entry in entries):
            self._pause = ROTATION_CHECK_SECONDS

    def _choose(self, config: wgconf.Config, paths: Paths, now: float) -> list[peering.Entry]:
        """An entry for each peer in wg0.conf. A relayed peer's mesh address moves to its relay's."""
        keys = {peer.allowed_ips: peer.public_key for peer in config.peers}
        holders = {address: live for live in self._live.values() for address in live.allowed_ips}
        owned = {name: {f"{pulse.address_of(m['address'])}/32"} for name, m in paths.peers.items()}
        for name, (address,) in owned.items():
            paths.observe(name, holders.get(address), now)
        for name, member in paths.peers.items():
            relay = paths.relay(name, now)
            owned[relay or name].add(f"{member['address']}/32")
            self._log(
                name, "direct" if paths.is_direct(name, now) else f"through {relay}" if relay else "none"
            )
        return [
            peering.Entry(
                public_key=key,
                next_key=member["next_public_key"] if key == member["public_key"] else None,
                allowed_ips=frozenset(owned[name]),
                afresh=paths.dial(name, now),
                endpoint=paths.links[name].target,
            )
            for name, member in paths.peers.items()
            if (key := keys.get(f"{member['address']}/32"))
        ]

    def _log(self, name: str, path: str) -> None:
        if self._logged.get(name, "none") != path:
            log.info("tunnel: path to %s: %s", name, path)
        self._logged[name] = path

    def _peers_accept_next_key(self) -> bool:
        if (paths := self.pathfinder.paths) is None:
            return False
        key = system.run("wg", "pubkey", stdin=self._state.next_key.read_text()).strip()
        return paths.own["next_public_key"] == key and all(
            protocol.ask(member["address"], {"op": "accepts", "key": key})["accepts"]
            for member in paths.peers.values()
        )


def _metrics(paths: Paths, name: str, now: float, congestion_setting: str) -> device.Metrics:
    metrics: device.Metrics = {}
    if (mtu := paths.mtu(name, now)) < paths.device_mtu:
        metrics["mtu"] = mtu
    algorithm = congestion.choose(congestion_setting, rtt=paths.least_rtt(name, now))
    if algorithm and congestion.is_available(algorithm):
        metrics["congestion"] = algorithm
    return metrics
