"""Tests a link the way a job uses it: with full-sized TCP segments in both directions."""

from __future__ import annotations

import json
import socket
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    DRAIN,
    ECHO,
    FLOOD,
    BandwidthRequest,
    Duration,
    Echo,
    Echoed,
    LinkResult,
    Rates,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.schema import Invalid, parse

from ..transport import calls
from ..transport.dial import Stream

BULK_BYTES = 256 << 10
BULK_SECONDS = 10
PARALLEL_LINKS = 16
BLOCK_BYTES = 1 << 18
WARM_UP = 0.25  # The share of a flood that is not counted, as TCP is still finding the rate.


def echo(request: Echo) -> Echoed:
    return {"clock": time.time(), "payload": request.get("payload")}


def probe_links(addresses: Mapping[str, str], *, seconds: float, bulk: bool = True) -> dict[str, LinkResult]:
    deadline = time.monotonic() + seconds

    def retry(address: str) -> LinkResult:
        while (result := _probe(address, bulk))["failed"] and time.monotonic() < deadline:
            time.sleep(0.2)
        return result

    with ThreadPoolExecutor(PARALLEL_LINKS) as pool:
        return dict(zip(addresses, pool.map(retry, addresses.values())))


def bandwidth(request: BandwidthRequest) -> Rates:
    """Megabits a second in each direction, one after the other, as the receiver counts them."""
    address, seconds = request["address"], request["seconds"]
    rates: Rates = {"out": None, "in": None}
    with suppress(OSError, Invalid), calls.begin(address, DRAIN, Duration(seconds=seconds)) as stream:
        _flood(stream.socket, seconds)
        rates["out"] = parse(float, stream.socket.recv(1024))
    with suppress(OSError, Invalid), calls.begin(address, FLOOD, Duration(seconds=seconds)) as stream:
        rates["in"] = _count(stream.socket, seconds)
    return rates


def drain(request: Duration, stream: Stream) -> None:
    link = stream.socket
    link.sendall(json.dumps(_count(link, request["seconds"])).encode())
    while link.recv(BLOCK_BYTES):  # Closing first would reset the connection, and could lose the answer.
        pass


def flood(request: Duration, stream: Stream) -> None:
    _flood(stream.socket, request["seconds"])


def _flood(link: socket.socket, seconds: float) -> None:
    """Send a little longer than the receiver counts."""
    block, end = bytes(BLOCK_BYTES), time.monotonic() + seconds * (1 + WARM_UP)
    link.settimeout(BULK_SECONDS + seconds)
    while time.monotonic() < end:
        link.send(block)


def _count(link: socket.socket, seconds: float) -> float:
    buffer, count = bytearray(BLOCK_BYTES), 0
    link.settimeout(BULK_SECONDS)
    link.recv_into(buffer)
    start = time.monotonic() + seconds * WARM_UP
    end = start + seconds * (1 - WARM_UP)
    with suppress(socket.timeout):
        while (left := end - time.monotonic()) > 0:
            link.settimeout(left)
            if not (size := link.recv_into(buffer)):
                break
            count += size if time.monotonic() > start else 0
    link.settimeout(BULK_SECONDS)
    return round(count * 8 / (end - start) / 1e6, 2)


def _probe(address: str, bulk: bool) -> LinkResult:
    step: Literal["connect", "bulk"] = "connect"
    try:
        calls.ask(address, ECHO, Echo(), timeout=1.5)
        if bulk:
            step = "bulk"
            calls.ask(address, ECHO, Echo(payload="x" * BULK_BYTES), timeout=BULK_SECONDS)
        # Timed last, when no handshake can delay it.
        took, ahead = min(_time_echo(address) for _ in range(3))
    except (OSError, WiretrainError) as error:
        return {"failed": step, "error": str(error)}
    return {"failed": None, "clock_ahead_s": ahead, "rtt_ms": round(took / 2 * 1000, 2)}


def _time_echo(address: str) -> tuple[float, float]:
    """An exchange takes four one-way trips, and the peer reads its clock after the third."""
    sent = time.time()
    clock = calls.ask(address, ECHO, Echo())["clock"]
    took = time.time() - sent
    return took, clock - (sent + 0.75 * took)
