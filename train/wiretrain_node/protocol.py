"""One JSON line each way: between supervisors on wg0, and from the host's modules on a Unix socket.

Only root can use a port below 1024, so a supervisor's source port proves that it is no worker.
"""

from __future__ import annotations

import errno
import json
import random
import socket
import socketserver
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .formats import PROTOCOL
from .state import WiretrainError

PORT = 599
FIRST_UNPRIVILEGED_PORT = 1024
MAX_MESSAGE_BYTES = 4 << 20
SERVE_SECONDS = 30

Message = dict[str, Any]
Operations = Mapping[str, Callable[[Message], Message]]
# These get the connection, in place of returning a reply.
Transfers = Mapping[str, Callable[[Message, socket.socket], None]]


def ask(address: str, request: Message, *, timeout: float = 3) -> Message:
    with call(address, request, timeout=timeout) as connection, connection.makefile("rb") as replies:
        line = replies.readline(MAX_MESSAGE_BYTES)
    if not line.endswith(b"\n"):
        raise ConnectionError("the reply was cut short")
    reply: Message = json.loads(line)
    if "refused" in reply:
        raise WiretrainError(reply["refused"])
    return reply


@contextmanager
def call(address: str, request: Message, *, timeout: float = 3) -> Iterator[socket.socket]:
    with _connect(address, timeout) as connection:
        connection.sendall(json.dumps({"version": PROTOCOL, **request}).encode() + b"\n")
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


class _MeshServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return bool(client_address[1] < FIRST_UNPRIVILEGED_PORT)


class _HostServer(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True


def serve_mesh(operations: Operations, transfers: Transfers) -> None:
    _start(_MeshServer(("", PORT), _handler(operations, transfers)))


def serve_host(path: Path, operations: Operations) -> None:
    path.unlink(missing_ok=True)
    _start(_HostServer(str(path), _handler(operations, {})))


def _start(server: socketserver.BaseServer) -> None:
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 3600}, daemon=True).start()


def _handler(operations: Operations, transfers: Transfers) -> type[socketserver.StreamRequestHandler]:
    class Handler(socketserver.StreamRequestHandler):
        timeout = SERVE_SECONDS

        def handle(self) -> None:
            with suppress(OSError, ValueError):  # The caller went away.
                request = json.loads(self.rfile.readline(MAX_MESSAGE_BYTES))
                op = request.get("op") if request.get("version") == PROTOCOL else ""
                if op in transfers:
                    transfers[op](request, self.connection)
                    return
                if op in operations:
                    reply = operations[op](request)
                else:
                    reply = {"refused": "its supervisor is from another release. Run provision.yml."}
                self.wfile.write(json.dumps(reply).encode() + b"\n")

    return Handler
