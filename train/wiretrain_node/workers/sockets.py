"""Looks at the node's TCP sockets."""

from __future__ import annotations

import socket
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

ALIVE = ("01", "0A")  # Established, or listening.
# From linux/inet_diag.h and linux/tcp.h. A pod need not have `ss`, which asks the same.
SOCK_DIAG, BY_FAMILY, DUMP, TCP_INFO, ESTABLISHED = 4, 20, 0x301, 2, 1
REQUEST, HEADER, ATTRIBUTE = struct.Struct("=IHH8xBBBxI48x"), struct.Struct("=IH10x"), struct.Struct("=HH")
PORTS, OWNER, CARRIED = struct.Struct("!4xHH"), struct.Struct("=64xII"), struct.Struct("=120xQQ")


def has_socket(port: int) -> bool:
    """Whether a live one has this port at either end."""
    tables = Path("/proc/net").glob("tcp*")
    rows = (line.split() for table in tables for line in table.read_text().splitlines()[1:])
    return any(row[3] in ALIVE and f":{port:04X}" in (row[1][-5:], row[2][-5:]) for row in rows)


def carried(uid: int, *, but: Collection[int]) -> dict[str, int]:
    """The bytes that each of a user's TCP connections has carried, unless it has one of these ports."""
    found = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError, struct.error):  # A sandbox's kernel may not tell.
            for message in _connections(family):
                owner, inode = OWNER.unpack_from(message)
                if owner == uid and set(PORTS.unpack_from(message)).isdisjoint(but):
                    info = dict(_parts(message[OWNER.size :], ATTRIBUTE)).get(TCP_INFO, b"")
                    found[str(inode)] = sum(CARRIED.unpack_from(info))
    return found


def _connections(family: int) -> Iterator[bytes]:
    wanted = family, socket.IPPROTO_TCP, 1 << TCP_INFO - 1, 1 << ESTABLISHED
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, SOCK_DIAG) as kernel:
        kernel.send(REQUEST.pack(REQUEST.size, BY_FAMILY, DUMP, *wanted))
        while True:
            for kind, message in _parts(kernel.recv(1 << 16), HEADER):
                if kind != BY_FAMILY:
                    return
                yield message


def _parts(block: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Each has its size and its kind in front, and is padded to four bytes."""
    at = 0
    while at < len(block):
        size, kind = header.unpack_from(block, at)
        yield kind, block[at + header.size : at + size]
        at += size + -size % 4
