"""Carries the contract's calls: between supervisors on wg0, and from the host's modules on a Unix socket.

Only root can use a port below 1024, so a supervisor's source port proves that it is no worker.
"""

from __future__ import annotations

import errno
import random
import socket
import socketserver
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    OTHER_RELEASE,
    PROTOCOL,
    A,
    Call,
    Envelope,
    Q,
    Refusal,
    Refused,
    line_of,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.schema import Invalid, parse

PORT = 599
FIRST_UNPRIVILEGED_PORT = 1024
MAX_MESSAGE_BYTES = 4 << 20
SERVE_SECONDS = 30
PARALLEL_CALLS = 64


class Routes:
    """The calls that one server answers."""

    def __init__(self) -> None:
        self._handlers: dict[str, Callable[[bytes, socket.socket], None]] = {}

    def add(self, call: Call[Q, A], handler: Callable[[Q], A]) -> None:
        self.add_transfer(call, lambda request, connection: connection.sendall(line_of(handler(request))))

    def add_transfer(self, call: Call[Q, A], handler: Callable[[Q, socket.socket], None]) -> None:
        """The handler gets the connection, in place of returning an answer."""
        self._handlers[call.op] = lambda line, connection: handler(parse(call.request, line), connection)

    def serve(self, line: bytes, connection: socket.socket) -> None:
        try:
            envelope = parse(Envelope, line)
            if envelope["version"] != PROTOCOL or envelope["op"] not in self._handlers:
                raise Refused(OTHER_RELEASE)
            self._handlers[envelope["op"]](line, connection)
        except Invalid as error:
            connection.sendall(line_of(Refusal(refused=f"the request is not valid: {error}.")))
        except Refused as error:
            connection.sendall(line_of(Refusal(refused=str(error))))


def ask(address: str, call: Call[Q, A], request: Q, *, timeout: float = 3) -> A:
    with begin(address, call, request, timeout=timeout) as connection, connection.makefile("rb") as replies:
        return call.decode(replies.readline(MAX_MESSAGE_BYTES))


def ask_all(addresses: Mapping[str, str], call: Call[Q, A], request: Q) -> dict[str, A]:
    """The answers of those hosts that give one."""

    def try_one(address: str) -> A | None:
        with suppress(OSError, Refused):
            return ask(address, call, request)
        return None

    with ThreadPoolExecutor(PARALLEL_CALLS) as pool:
        answers = zip(addresses, pool.map(try_one, addresses.values()))
        return {host: answer for host, answer in answers if answer is not None}


@contextmanager
def begin(address: str, call: Call[Q, A], request: Q, *, timeout: float = 3) -> Iterator[socket.socket]:
    with _connect(address, timeout) as connection:
        connection.sendall(call.encode(request))
        yield connection


def _connect(address: str, timeout: float) -> socket.socket:
    for port in random.sample(range(PORT + 1, FIRST_UNPRIVILEGED_PORT), 64):
        connection = socket.socket()
        try:
            # Close with a reset: TIME_WAIT would soon use up the few privileged ports.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.settimeout(timeout)
            connection.bind(("", port))
            connection.connect((address, PORT))
        except OSError as error:
            connection.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return connection
    raise OSError(errno.EADDRINUSE, "no privileged port is free")


class _OpenServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024


class _MeshServer(_OpenServer):
    def verify_request(self, request: Any, client_address: Any) -> bool:
        return bool(client_address[1] < FIRST_UNPRIVILEGED_PORT)


class _HostServer(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True


def serve_mesh(routes: Routes) -> None:
    _start(_MeshServer(("", PORT), _handler(routes)))


def serve_host(path: Path, routes: Routes) -> None:
    path.unlink(missing_ok=True)
    _start(_HostServer(str(path), _handler(routes)))


@contextmanager
def serving_workers(port: int, routes: Routes) -> Iterator[None]:
    with _OpenServer(("127.0.0.1", port), _handler(routes)) as server:
        _start(server, poll_seconds=0.25)
        try:
            yield
        finally:
            server.shutdown()


def _start(server: socketserver.BaseServer, *, poll_seconds: float = 3600) -> None:
    threading.Thread(target=server.serve_forever, args=(poll_seconds,), daemon=True).start()


def _handler(routes: Routes) -> type[socketserver.StreamRequestHandler]:
    class Handler(socketserver.StreamRequestHandler):
        timeout = SERVE_SECONDS

        def handle(self) -> None:
            with suppress(OSError):  # The caller went away.
                routes.serve(self.rfile.readline(MAX_MESSAGE_BYTES), self.connection)

    return Handler
