"""Keeps the firewall, wg0, its peers and its routes as members.json and the chosen paths have them."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import (
    INTERFACE,
    Membership,
    PeerStatus,
    Tuning,
    TunnelStatus,
    own_interface,
    own_member,
    tunnel_part_of,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    LostPeers,
    Sightings,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import StateDir

from . import congestion, detours, device, firewall, names, peering, system
from .pathfinder import Pathfinder, PathsThread
from .paths import Paths, Route

log = logging.getLogger(__name__)

CHECK_SECONDS = 5.0
SEARCH_CHECK_SECONDS = 1.0
ROTATION_CHECK_SECONDS = 0.2  # Traffic from a peer that has switched keys is lost until the next check.


class Tunnel:
    def __init__(self, state: StateDir) -> None:
        self._state, self._news, self._paths = state, threading.Event(), PathsThread()
        self.pathfinder = Pathfinder(self._paths, self._news)
        self._lock = threading.Lock()
        self._membership: Membership | None = None
        self._loaded_stamp = 0
        self._implementation: str | None = None
        self._error: str | None = None
        self._pause = CHECK_SECONDS
        self._live: dict[str, peering.LivePeer] = {}
        self._logged: dict[str, str] = {}
        self._detours: set[str] | None = None
        self._admitted: list[str] | None = None

    @property
    def loops(self) -> list[Callable[[], None]]:
        return [self._keep, *self.pathfinder.loops]

    def reconcile(self) -> None:
        with self._lock:
            try:
                self._converge(self._load())
            except (WiretrainError, OSError) as error:
                if str(error) != self._error:
                    log.error("tunnel: %s", error)
                self._error = str(error)
            else:
                self._error = None

    def status(self) -> TunnelStatus:
        ipv6, peers = self._paths.call(_status_of) if self._membership else (False, {})
        return TunnelStatus(implementation=self._implementation, error=self._error, ipv6=ipv6, peers=peers)

    def accepts(self, key: str) -> bool:
        return key in self._live

    def sightings(self, request: LostPeers) -> Sightings:
        return Sightings(
            sightings=self._paths.call(lambda paths, now: paths.sightings_of(request["of"], now))
        )

    def out_of_reach(self, seconds: float) -> list[str]:
        return self._paths.call(partial(Paths.out_of_reach, seconds=seconds)) if self._membership else []

    def admit(self, addresses: list[str] | None) -> None:
        """Let only these members connect to the job's processes. None admits all."""
        with self._lock:
            if addresses != self._admitted:
                self._admitted, self._loaded_stamp = addresses, 0
                if addresses is not None:
                    self._load()
        self._news.set()

    def publish_names(self, nodes: world.Nodes) -> None:
        if self._membership:
            names.publish(self._membership["table"], nodes)

    def _keep(self) -> None:
        while True:
            self._news.clear()
            self.reconcile()
            time.sleep(0.1)  # Changes come in bursts, and one pass should cover them.
            self._news.wait(self._pause)

    def _load(self) -> Membership:
        stamp = self._state.members.path.stat().st_mtime_ns
        if stamp != self._loaded_stamp or self._membership is None:
            membership = tunnel_part_of(self._state.members.require())
            firewall.apply(membership, self._admitted)  # First, so that there never is a tunnel without it.
            self._paths.adopt(membership, ipv6=system.node_has_ipv6())
            self._membership, self._loaded_stamp = membership, stamp
            self._news.set()
        return self._membership

    def _converge(self, membership: Membership) -> None:
        tuning = self._state.tuning.salvage() or Tuning(congestion_control="host", batch=False)
        interface, port = own_interface(membership), own_member(membership)["port"]
        mtu = self._paths.call(lambda paths, _: paths.device_mtu)
        self._implementation = device.ensure(interface, mtu=mtu, batch=tuning["batch"])
        first_line, *peer_lines = system.run("wg", "show", INTERFACE, "dump").splitlines()
        private_key, _, live_port, _ = first_line.split("\t")
        if private_key != self._state.key.read_text().strip():
            system.run("wg", "set", INTERFACE, "private-key", str(self._state.key))
        if int(live_port) != port:
            system.run("wg", "set", INTERFACE, "listen-port", str(port))

        self._live = peering.parse_dump(peer_lines)
        routes = self._paths.call(partial(Paths.choose, live=self._live))
        metrics = {route.address: _metrics(route, mtu, tuning) for route in routes.values()}
        device.ensure_routes(interface, metrics)
        self._take_detours(routes)
        entries = peering.wanted([route.entry for route in routes.values()], self._live)
        if arguments := peering.changes(entries, self._live):
            system.run("wg", "set", INTERFACE, *arguments)
        self._log(routes)
        if any(not entry.allowed_ips for entry in entries):
            self._pause = ROTATION_CHECK_SECONDS
        else:
            self._pause = CHECK_SECONDS if all(r.is_direct for r in routes.values()) else SEARCH_CHECK_SECONDS

    def _take_detours(self, routes: Mapping[str, Route]) -> None:
        targets = {r.entry.endpoint for r in routes.values() if r.is_from_spare and r.entry.endpoint}
        if targets != self._detours:
            self._detours = targets
            try:
                detours.ensure(targets)
            except WiretrainError as error:  # The other tries go on without it.
                log.error("tunnel: %s", error)

    def _log(self, routes: Mapping[str, Route]) -> None:
        for name, route in routes.items():
            path = "direct" if route.is_direct else f"through {route.relay}" if route.relay else "none"
            if self._logged.get(name, "none") != path:
                log.info("tunnel: path to %s: %s", name, path)
            self._logged[name] = path


def _status_of(paths: Paths, now: float) -> tuple[bool, dict[str, PeerStatus]]:
    return paths.ipv6, {name: paths.status(name, now, clock=time.time()) for name in paths.peers}


def _metrics(route: Route, device_mtu: int, tuning: Tuning) -> device.Metrics:
    metrics: device.Metrics = {}
    if route.mtu < device_mtu:
        metrics["mtu"] = route.mtu
    algorithm = congestion.choose(tuning["congestion_control"], rtt=route.rtt)
    if algorithm and congestion.is_available(algorithm):
        metrics["congestion"] = algorithm
    return metrics
