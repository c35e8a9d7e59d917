"""Tests a link the way a job uses it: with full-sized TCP segments in both directions."""

from __future__ import annotations

import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from . import protocol
from .protocol import Message
from .state import WiretrainError

BULK_BYTES = 256 << 10
BULK_SECONDS = 10
PARALLEL_LINKS = 16


def echo(request: Message) -> Message:
    return {"clock": time.time(), "payload": request.get("payload")}


def probe_links(addresses: Mapping[str, str], *, seconds: float) -> dict[str, Message]:
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(PARALLEL_LINKS) as pool:
        return dict(zip(addresses, pool.map(lambda address: _retry(address, deadline), addresses.values())))


def _retry(address: str, deadline: float) -> Message:
    while (result := _probe(address))["failed"] and time.monotonic() < deadline:
        time.sleep(0.2)
    return result


def _probe(address: str) -> Message:
    """`failed` names the step that did not work: `connect` or `bulk`."""
    step = "connect"
    try:
        protocol.ask(address, {"op": "echo"}, timeout=1.5)
        step = "bulk"
        protocol.ask(address, {"op": "echo", "payload": "x" * BULK_BYTES}, timeout=BULK_SECONDS)
        # Timed last, when no handshake can delay it.
        sent = time.time()
        clock = protocol.ask(address, {"op": "echo"})["clock"]
        received = time.time()
    except (OSError, WiretrainError) as error:
        return {"failed": step, "error": str(error)}
    # The peer read its clock three of the exchange's four one-way trips after it began.
    return {"failed": None, "clock_ahead_s": clock - (sent + 0.75 * (received - sent))}
