"""The client and the server of the contract's calls, for supervisors and for a job's own programs alike."""

from __future__ import annotations

import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    MAX_MESSAGE_BYTES,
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

from .dial import FIRST_UNPRIVILEGED_PORT, PORT, Stream, dial

SERVE_SECONDS = 30
PARALLEL_CALLS = 64


def ask(peer: str | None, call: Call[Q, A], request: Q, *, timeout: float | None = 3) -> A:
    with begin(peer, call, request, timeout=timeout) as stream:
        return call.read_answer(stream.reader)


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
def begin(peer: str | None, call: Call[Q, A], request: Q, *, timeout: float | None = 3) -> Iterator[Stream]:
    with dial(peer, call.service, timeout) as connection, connection.makefile("rb") as reader:
        connection.sendall(call.encode(request))
        yield Stream(connection, reader)


class Routes:
    """The calls that one server answers."""

    def __init__(self) -> None:
        self._handlers: dict[str, Callable[[bytes, Stream], None]] = {}

    def add(self, call: Call[Q, A], handler: Callable[[Q], A]) -> None:
        def answer(request: Q, stream: Stream) -> None:
            try:
                line = line_of(handler(request))
            except (OSError, WiretrainError) as error:
                raise Refused(str(error)) from error
            stream.socket.sendall(line)

        self.add_stream(call, answer)

    def add_stream(self, call: Call[Q, A], handler: Callable[[Q, Stream], None]) -> None:
        """The handler gets the stream, in place of returning an answer."""
        self._handlers[call.op] = lambda line, stream: handler(parse(call.request, line), stream)

    def serve(self, stream: Stream) -> None:
        line = stream.reader.readline(MAX_MESSAGE_BYTES)
        try:
            envelope = parse(Envelope, line)
            if envelope["version"] != PROTOCOL or envelope["op"] not in self._handlers:
                raise Refused(OTHER_RELEASE)
            self._handlers[envelope["op"]](line, stream)
        except Invalid as error:
            stream.socket.sendall(line_of(Refusal(refused=f"the request is not valid: {error}.")))
        except Refused as error:
            stream.socket.sendall(line_of(Refusal(refused=str(error))))


class Server(socketserver.ThreadingTCPServer):
    """Answers on a thread of its own: on a Unix socket, or else to other supervisors on wg0."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, routes: Routes, unix_address: str | None = None) -> None:
        class Handler(socketserver.StreamRequestHandler):
            timeout = SERVE_SECONDS
            disable_nagle_algorithm = unix_address is None

            def handle(self) -> None:
                with suppress(OSError):  # The caller went away.
                    routes.serve(Stream(self.connection, self.rfile))  # type: ignore[arg-type]

        self.address_family = socket.AF_UNIX if unix_address else socket.AF_INET
        super().__init__(unix_address or ("", PORT), Handler)  # type: ignore[arg-type]
        threading.Thread(target=self.serve_forever, args=(3600,), daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self.address_family == socket.AF_UNIX or client_address[1] < FIRST_UNPRIVILEGED_PORT
