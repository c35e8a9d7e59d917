"""Carries the streams of a job's programs from one node to another, and keeps them within that job.

A program names only a peer and a service. Its supervisor adds which launch it belongs to, so that it cannot
ask for another job's services.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Protocol

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    DATASETS,
    DIAL,
    ENTER,
    MAX_MESSAGE_BYTES,
    Destination,
    Q,
    Refused,
    Visit,
)

from . import datasets
from .calls import Routes
from .dial import Stream, dial, dial_local, splice


class Tenant(Protocol):
    """The launch that a node runs."""

    @property
    def launch_id(self) -> str: ...

    @property
    def run_id(self) -> str: ...

    @property
    def leaders_address(self) -> str: ...

    def peers(self, service: str) -> Collection[str]:
        """The addresses at which its programs may use this service."""


class Gateway:
    def __init__(
        self, tenant: Callable[[], Tenant], *, store: Callable[[str], Routes], rounds: Routes
    ) -> None:
        """`store` serves the snapshots of some run. `tenant` raises Refused on an idle node."""
        self._tenant, self._store, self._rounds = tenant, store, rounds

    def add_routes(self, *, for_programs: Routes, for_peers: Routes) -> None:
        for_programs.add_stream(DIAL, partial(_hear_out, self._send))
        for_peers.add_stream(DATASETS, datasets.serve)
        for_peers.add_stream(ENTER, partial(_hear_out, self._receive))

    def _send(self, destination: Destination, stream: Stream) -> None:
        if destination["service"] == "datasets":
            _pass_on(stream, str(destination["peer"]), DATASETS.encode({}), destination["timeout"])
            return
        tenant, service = self._tenant(), destination["service"]
        peer = destination["peer"] or tenant.leaders_address
        if service == "supervisor" or (destination["peer"] and peer not in tenant.peers(service)):
            raise Refused(f"{peer} has no {service} for this job")
        visit = Visit(run=tenant.run_id, launch=tenant.launch_id, service=service)
        _pass_on(stream, peer, ENTER.encode(visit), destination["timeout"])

    def _receive(self, visit: Visit, stream: Stream) -> None:
        if visit["service"] == "store":  # Any launch of a run may resume from that run's snapshots.
            self._store(visit["run"]).serve(stream)
        elif visit["launch"] != self._tenant().launch_id:
            raise Refused("it has no part in that launch")
        elif visit["service"] == "rounds":
            self._rounds.serve(stream)
        else:
            try:
                server = dial_local(visit["service"], None)
            except OSError as error:
                raise Refused(f"its {visit['service']} does not run") from error
            with server:
                splice(stream, server)


def _pass_on(stream: Stream, peer: str, opening: bytes, timeout: float | None) -> None:
    try:
        server = dial(peer, "supervisor", timeout)
    except OSError as error:
        raise Refused(str(error)) from error
    with server:
        server.sendall(opening)
        splice(stream, server)


def _hear_out(handler: Callable[[Q, Stream], None], request: Q, stream: Stream) -> None:
    """Closing with the call unread would reset the connection, and the caller could miss the refusal."""
    try:
        handler(request, stream)
    except Refused:
        stream.reader.readline(MAX_MESSAGE_BYTES)
        raise
