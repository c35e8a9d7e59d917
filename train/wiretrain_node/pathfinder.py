"""Feeds the choice of paths: pings the peers, measures them, and asks DNS and third nodes for lost ones."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from . import endpoints, pathmtu, protocol, pulse
from .formats import Membership
from .paths import DIAL_SECONDS, Paths
from .state import WiretrainError

LOOKUP_SECONDS = 5
SIGHTING_SECONDS = 2
PARALLEL_PEERS = 8


class Pathfinder:
    def __init__(self, news: threading.Event) -> None:
        """`news` is set whenever the tunnel may have to change."""
        self.paths: Paths | None = None
        self._news, self._found, self._lost = news, threading.Event(), threading.Event()
        self._pulse = pulse.Pulse()
        self._by_address: dict[str, str] = {}

    @property
    def loops(self) -> list[Callable[[], None]]:
        return [self._ping, self._listen, self._look_up, self._ask_around, self._keep_measuring]

    def adopt(self, membership: Membership) -> Paths:
        paths = Paths(membership, time.monotonic(), ipv6=endpoints.node_has_ipv6(), before=self.paths)
        for name, member in paths.peers.items():
            former = self.paths.peers.get(name) if self.paths else None
            if former is None or former["endpoint"] != member["endpoint"]:
                endpoint = member["endpoint"]
                paths.links[name].resolved = endpoints.resolve(endpoint, numeric=True) if endpoint else []
                paths.links[name].last_good = None
        self._by_address = {pulse.address_of(member["address"]): name for name, member in paths.peers.items()}
        self.paths = paths
        return paths

    def measure(self, *, again: bool = False) -> None:
        if (paths := self.paths) and (names := paths.to_measure(time.monotonic(), again=again)):
            with ThreadPoolExecutor(PARALLEL_PEERS) as pool:
                list(pool.map(partial(self._measure, paths), names))
            self._news.set()

    def _ping(self) -> None:
        was_lost: list[str] = []
        while True:
            if paths := self.paths:
                for name, member in paths.peers.items():
                    self._pulse.ping(pulse.address_of(member["address"]), sees=paths.kind(name))
                if (lost := paths.lost(time.monotonic())) != was_lost:
                    was_lost = lost
                    self._lost.set()
                    self._news.set()
            time.sleep(paths.ping_seconds if paths else 0.1)

    def _listen(self) -> None:
        for address, message in self._pulse.listen():
            paths, name, now = self.paths, self._by_address.get(address), time.monotonic()
            if paths is None or name is None or name not in paths.links:
                continue
            was_direct = paths.is_direct(name, now)
            if "pong" in message:
                paths.answered(name, now, rtt=now - message["pong"])
                if not was_direct:
                    self._news.set()
                    self._found.set()
            else:
                paths.links[name].seen_as = message["sees"]
                if not was_direct and paths.links[name].pinged_back_at < now - DIAL_SECONDS:
                    # The peer is about to leave its relay, and this end must follow at once.
                    paths.links[name].pinged_back_at = now
                    self._pulse.ping(address, sees=paths.kind(name))

    def _look_up(self) -> None:
        """A name's address may have changed. DNS can take long, so it has a thread of its own."""
        while True:
            if paths := self.paths:
                lost = paths.lost(time.monotonic())
                for name, link in paths.links.items():
                    if (endpoint := paths.peers[name]["endpoint"]) and (name in lost or not link.resolved):
                        link.resolved = endpoints.resolve(endpoint) or link.resolved
            time.sleep(LOOKUP_SECONDS if paths else 0.1)

    def _ask_around(self) -> None:
        while True:
            self._lost.wait(SIGHTING_SECONDS * (self.paths.ping_seconds if self.paths else 1))
            self._lost.clear()
            if (paths := self.paths) is None:
                continue
            now = time.monotonic()
            lost = [name for name in paths.lost(now) if now - paths.links[name].created_at > DIAL_SECONDS]
            sightings = {}
            for helper in (name for name in paths.helpers if lost and paths.is_direct(name, now)):
                sightings[helper] = paths.sightings.get(helper, {})  # A busy link is no reason to leave it.
                with suppress(OSError, WiretrainError):
                    address = pulse.address_of(paths.peers[helper]["address"])
                    sightings[helper] = protocol.ask(address, {"op": "sightings", "of": lost})["sightings"]
            if sightings != paths.sightings:
                paths.sightings = sightings
                self._news.set()

    def _keep_measuring(self) -> None:
        while True:
            self._found.wait(SIGHTING_SECONDS)
            self._found.clear()
            self.measure()

    def _measure(self, paths: Paths, name: str) -> None:
        link, peer = paths.links[name], paths.peers[name]
        address, patience = pulse.address_of(peer["address"]), 0.2 + 3 * (link.rtt or 0)
        found = pathmtu.measure(
            lambda size: pulse.exchange(address, size=size, timeout=patience),
            largest=min(paths.device_mtu, paths.largest_mtu(paths.own), paths.largest_mtu(peer)),
            known=link.mtu,
        )
        if found is not None:
            link.mtu, link.measured_at = found, time.monotonic()
