"""A node's ways to all its peers: the tunnel, which a pod lacks, and SSH for the pairs with a pod in them."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ansible_collections.wiretrain.fleet.plugins.module_utils.commands import public_key
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import sync_folder
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import (
    KeyKind,
    Membership,
    TunnelStatus,
    own_member,
    peers_of,
    ssh_peers_of,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    ACCEPTS,
    Accepts,
    Key,
    LinkResult,
    LostPeers,
    ProbeRequest,
    Sightings,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import StateDir

from ..transport import calls, ssh
from . import probe, system
from .tunnel import Tunnel

log = logging.getLogger(__name__)


class Network:
    def __init__(self, state: StateDir) -> None:
        self.is_pod = state.entry.exists()
        self._state, self._lock, self._stamp = state, threading.Lock(), 0
        self._tunnel = None if self.is_pod else Tunnel(state)
        self._links = ssh.Links(state.key_files["ssh"].current, system.ENVIRONMENT)
        self._membership: Membership | None = None
        self._error: str | None = None

    @property
    def loops(self) -> list[Callable[[], None]]:
        return [self._keep, *(self._tunnel.loops if self._tunnel else [])]

    @property
    def host(self) -> str:
        return self._membership["host"] if self._membership else ""

    def reconcile(self) -> None:
        self._load()
        if self._tunnel:
            self._tunnel.reconcile()

    def status(self) -> TunnelStatus:
        if self._tunnel is None:
            return TunnelStatus(
                implementation="ssh", error=self._error, ipv6=True, peers=self._links.status()
            )
        status = self._tunnel.status()
        return {**status, "peers": {**status["peers"], **self._links.status()}}

    def probe(self, request: ProbeRequest) -> dict[str, LinkResult]:
        self.reconcile()
        self._links.hurry()
        if self._tunnel and request.get("measure"):
            self._tunnel.pathfinder.measure(again=True)
            self._tunnel.reconcile()
        bulk = request.get("bulk", True)
        results = probe.probe_links(request["addresses"], seconds=request["seconds"], bulk=bulk)
        self._links.note_answers([name for name, result in results.items() if not result["failed"]])
        if self._tunnel:
            self._tunnel.pathfinder.measure()  # The probe may have waited for paths that are not measured.
        return results

    def accepts(self, request: Key) -> Accepts:
        members = self._membership["table"]["members"].values() if self._membership else ()
        is_listed = any(request["key"] in member.get("ssh_keys", []) for member in members)
        return Accepts(accepts=is_listed or bool(self._tunnel and self._tunnel.accepts(request["key"])))

    def sightings(self, request: LostPeers) -> Sightings:
        return self._tunnel.sightings(request) if self._tunnel else Sightings(sightings={})

    def out_of_reach(self, seconds: float) -> list[str]:
        return self._links.out_of_reach(seconds) + (
            self._tunnel.out_of_reach(seconds) if self._tunnel else []
        )

    def admit(self, addresses: list[str] | None) -> None:
        """No peer can connect to a pod's workers in any case."""
        if self._tunnel:
            self._tunnel.admit(addresses)

    def publish_names(self, nodes: world.Nodes) -> None:
        if self._tunnel:
            self._tunnel.publish_names(nodes)

    def _load(self) -> None:
        with self._lock:
            try:
                if (stamp := self._state.members.path.stat().st_mtime_ns) != self._stamp:
                    self._membership, self._stamp = self._state.members.require(), stamp
                    self._links.adopt(self._membership)
                self._error = None
            except (WiretrainError, OSError) as error:
                self._error = str(error)

    def _keep(self) -> None:
        """Switch to the staged private keys as soon as every peer is ready to hear from them."""
        while True:
            time.sleep(1)
            self._load()
            staged = [files for files in self._state.key_files.values() if files.next.exists()]
            with suppress(WiretrainError, OSError):  # A peer is away; the switch waits for it.
                if staged and self._membership and self._peers_accept_next_keys(self._membership):
                    for files in staged:
                        files.next.replace(files.current)
                    sync_folder(self._state.mesh)
                    log.info("tunnel: switched to the next key")
                    self.reconcile()

    def _peers_accept_next_keys(self, membership: Membership) -> bool:
        own, over_ssh = own_member(membership), ssh_peers_of(membership)
        ssh_key = self._next_key("ssh") if over_ssh or self.is_pod else ""
        if self.is_pod:
            key, is_listed = ssh_key, ssh_key in own.get("ssh_keys", [])
        else:
            key = self._next_key("wireguard")
            is_listed = key == own["next_public_key"]
        return is_listed and all(
            calls.ask(peer["address"], ACCEPTS, Key(key=ssh_key if name in over_ssh else key))["accepts"]
            for name, peer in peers_of(membership).items()
        )

    def _next_key(self, kind: KeyKind) -> str:
        """After a crash in mid-switch, one kind has only the current one."""
        files = self._state.key_files[kind]
        return public_key(kind, files.next if files.next.exists() else files.current, env=system.ENVIRONMENT)
