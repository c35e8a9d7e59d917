"""Feeds the choice of paths: pings the peers, measures them, and asks DNS and third nodes for lost ones."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import Membership, Sighting
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import SIGHTINGS, LostPeers

from ..transport import calls
from . import pathmtu, pulse, system
from .paths import Measurement, Paths

LOOKUP_SECONDS = 5
SIGHTING_SECONDS = 2
PARALLEL_PEERS = 8

T = TypeVar("T")


class PathsThread:
    """The one thread that reads or changes Paths. It does no I/O, so a call to it returns at once."""

    def __init__(self) -> None:
        self.has_table = threading.Event()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="paths")
        self._paths: Paths

    def adopt(self, membership: Membership, *, ipv6: bool) -> None:
        def replace() -> None:
            before = self._paths if self.has_table.is_set() else None
            self._paths = Paths(membership, time.monotonic(), ipv6=ipv6, before=before)
            self.has_table.set()

        self._thread.submit(replace).result()

    def call(self, method: Callable[[Paths, float], T]) -> T:
        """Run a function of the paths and the time. Waits for the first member table."""
        self.has_table.wait()
        return self._thread.submit(lambda: method(self._paths, time.monotonic())).result()


class Pathfinder:
    def __init__(self, paths: PathsThread, news: threading.Event) -> None:
        """`news` is set whenever the tunnel may have to change."""
        self._paths, self._news = paths, news
        self._found, self._lost = threading.Event(), threading.Event()
        self._port = pulse.Port()

    @property
    def loops(self) -> list[Callable[[], None]]:
        return [self._ping, self._listen, self._look_up, self._ask_around, self._keep_measuring]

    def measure(self, *, again: bool = False) -> None:
        if not self._paths.has_table.is_set():
            return
        if due := self._paths.call(partial(Paths.to_measure, again=again)):
            with ThreadPoolExecutor(PARALLEL_PEERS) as pool:
                list(pool.map(self._measure, due))
            self._news.set()

    def _ping(self) -> None:
        was_lost: list[str] = []
        while True:
            pings, lost, pause = self._paths.call(
                lambda paths, now: (paths.pings(), paths.lost(now), paths.ping_seconds)
            )
            for address, kind in pings.items():
                self._port.ping(address, sees=kind)
            if lost != was_lost:
                was_lost = lost
                self._lost.set()
                self._news.set()
            time.sleep(pause)

    def _listen(self) -> None:
        for address, message in self._port.listen():
            if "pong" in message:
                rtt = time.monotonic() - message["pong"]
                if self._paths.call(partial(Paths.hear_pong, address=address, rtt=rtt)):
                    self._news.set()
                    self._found.set()
            elif kind := self._paths.call(
                partial(Paths.hear_ping, address=address, sees=message.get("sees"))
            ):
                self._port.ping(address, sees=kind)

    def _look_up(self) -> None:
        """A name's address may have changed. DNS can take long, so it has a thread of its own."""
        while True:
            if found := {name: system.resolve(name) for name in self._paths.call(Paths.to_look_up)}:
                self._paths.call(partial(Paths.looked_up, found=found))
            time.sleep(LOOKUP_SECONDS)

    def _ask_around(self) -> None:
        while True:
            self._lost.wait(SIGHTING_SECONDS * self._paths.call(lambda paths, _: paths.ping_seconds))
            self._lost.clear()
            lost, helpers = self._paths.call(Paths.to_ask)
            answers: dict[str, Mapping[str, Sighting] | None] = dict.fromkeys(helpers)
            for helper, address in helpers.items():
                with suppress(OSError, WiretrainError):
                    answers[helper] = calls.ask(address, SIGHTINGS, LostPeers(of=lost))["sightings"]
            if self._paths.call(partial(Paths.asked, answers=answers)):
                self._news.set()

    def _keep_measuring(self) -> None:
        while True:
            self._found.wait(SIGHTING_SECONDS)
            self._found.clear()
            self.measure()

    def _measure(self, due: Measurement) -> None:
        found = pathmtu.measure(
            lambda size: pulse.exchange(due.address, size=size, timeout=0.2 + 3 * due.rtt),
            largest=due.largest,
            known=due.known,
        )
        if found is not None:
            self._paths.call(partial(Paths.measured, address=due.address, mtu=found))
