"""Opens a stream to a service on another node. Only this file knows what carries it.

Supervisors connect to each other's TCP port on wg0. Only root can use a source port below 1024, so that port
proves that the caller is a supervisor. Where one of two is a pod, they use the sockets that ssh.py keeps up.
A job's own programs reach nothing but their own supervisor, on a Unix socket, and its gateway passes their
streams on.
"""

from __future__ import annotations

import errno
import random
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    DIAL,
    Destination,
    Service,
)

PORT = 599
FIRST_UNPRIVILEGED_PORT = 1024
GATEWAY = "gateway"
BLOCK_BYTES = 1 << 20
# By mesh address, for the peers that SSH reaches: what finds the Unix socket that leads there now.
OVER_SSH: dict[str, Callable[[], str]] = {}


class Stream(NamedTuple):
    """A connection, with the reader that may hold the next of its bytes already."""

    socket: socket.socket
    reader: IO[bytes]


def dial(peer: str | None, service: Service, timeout: float | None) -> socket.socket:
    """`peer` is a node's mesh address. For a job's programs, None means the job's leader.

    Each worker of an island serves a `share` to the others, which name it by its rank.
    """
    if service == "share":
        return dial_local(f"{service}-{peer}", timeout)
    if service == "supervisor":
        find = OVER_SSH.get(str(peer))
        return _dial_unix(find(), timeout) if find else _dial_supervisor(str(peer), timeout)
    connection = dial_local(GATEWAY, timeout)
    connection.sendall(DIAL.encode(Destination(peer=peer, service=service, timeout=timeout)))
    return connection


def local_address(name: str) -> str:
    """An abstract socket: it is seen only in this node, and a job cannot swap it for a link to another."""
    return f"\0wiretrain/{name}"


def dial_local(name: str, timeout: float | None) -> socket.socket:
    return _dial_unix(local_address(name), timeout)


def _dial_unix(address: str, timeout: float | None) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    connection.settimeout(timeout)
    return connection


def splice(caller: Stream, server: socket.socket) -> None:
    """Copy both ways until each side has closed."""
    for each in (caller.socket, server):
        each.settimeout(None)
        each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # Or a silent peer would keep it for ever.
    with server.makefile("rb") as answers:
        back = threading.Thread(target=_copy, args=(answers, caller.socket), daemon=True)
        back.start()
        _copy(caller.reader, server)
        back.join()


def _copy(source: IO[bytes], target: socket.socket) -> None:
    with suppress(OSError):
        while block := source.read1(BLOCK_BYTES):  # type: ignore[attr-defined]
            target.sendall(block)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _dial_supervisor(address: str, timeout: float | None) -> socket.socket:
    for port in random.sample(range(PORT + 1, FIRST_UNPRIVILEGED_PORT), 64):
        connection = socket.socket()
        try:
            # Close with a reset: TIME_WAIT would soon use up the few privileged ports.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # One port serves many peers.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(timeout)
            connection.bind(("", port))
            connection.connect((address, PORT))
        except OSError as error:
            connection.close()
            if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                raise
        else:
            return connection
    raise OSError(errno.EADDRINUSE, "no privileged port is free")
