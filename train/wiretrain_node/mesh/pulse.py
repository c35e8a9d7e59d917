"""Datagrams between supervisors, which always take the direct path.

WireGuard routes a relayed peer's mesh address to the relay. To keep testing the direct path, each node has a
second address, its pulse address, which is always routed to the node itself.
"""

from __future__ import annotations

import json
import re
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import PathKind, Pulse
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.schema import Invalid, parse

from ..transport.dial import PORT

HEADER_BYTES = 28
IP_MTU_DISCOVER, IP_PMTUDISC_PROBE = 10, 3


class Port:
    """This node's end."""

    def __init__(self) -> None:
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("", PORT))

    def ping(self, address: str, *, sees: PathKind) -> None:
        self._send({"ping": time.monotonic(), "sees": sees}, (address, PORT))

    def listen(self) -> Iterator[tuple[str, Pulse]]:
        """Answer pings, and yield all that comes from a supervisor's port."""
        while True:
            with suppress(OSError, Invalid):
                data, sender = self._socket.recvfrom(1 << 16)
                message = parse(Pulse, data)
                if "ping" in message:
                    counted: Pulse = {} if sender[1] == PORT else {"reassembled": _reassembled()}
                    self._send({"pong": message["ping"], **counted}, sender)
                if sender[1] == PORT:
                    yield sender[0], message

    def _send(self, message: Pulse, target: tuple[str, int]) -> None:
        with suppress(OSError):  # No endpoint yet, or a full queue.
            self._socket.sendto(json.dumps(message).encode(), socket.MSG_DONTWAIT, target)


def exchange(address: str, *, size: int = 0, timeout: float) -> int | None:
    """Ping with a packet of this size.

    Return how many packets the peer has ever put together from fragments.
    """
    with suppress(OSError, Invalid), socket.socket(type=socket.SOCK_DGRAM) as connection:
        connection.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_PROBE)
        connection.settimeout(timeout)
        connection.connect((address, PORT))
        connection.send(b'{"ping": 0}'.ljust(size - HEADER_BYTES))
        return parse(Pulse, connection.recv(1024)).get("reassembled")
    return None


def _reassembled() -> int:
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    snmp6 = Path("/proc/net/snmp6")
    over_ipv6 = re.findall(r"Ip6ReasmOKs\s+(\d+)", snmp6.read_text()) if snmp6.exists() else []
    return int(values[names.index("ReasmOKs")]) + sum(map(int, over_ipv6))
