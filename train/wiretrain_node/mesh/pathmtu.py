"""Finds the largest packet that a path carries in one piece. It relies on no ICMP."""

from __future__ import annotations

from collections.abc import Callable

STEP = 16  # WireGuard pads packets to this.
SMALLEST = 576
# Up to this size a packet counts as fitting even if it arrives in fragments. The peer's count includes other
# senders' fragments, which must not drive the MTU any lower.
ALWAYS_WHOLE = 1200
TRIES = 3

# Takes a size, and returns the peer's count of reassembled packets, or None if no answer came.
Exchange = Callable[[int], "int | None"]


def measure(exchange: Exchange, *, largest: int, known: int | None) -> int | None:
    """Return None if the path fails meanwhile."""
    sizes = [*range(SMALLEST, largest, STEP), largest]
    low, high = 0, len(sizes)  # sizes[low] fits, and sizes[high] does not.
    start = sizes.index(known) if known in sizes else high - 1
    guesses = [start, start + 1]  # Most paths are as wide as their ends, and stay as they were.
    while high - low > 1:
        index = next((guess for guess in guesses if low < guess < high), (low + high) // 2)
        fits = _fits(exchange, sizes[index])
        if fits is None:
            return None
        low, high = (index, high) if fits else (low, index)
    return sizes[low]


def _fits(exchange: Exchange, size: int) -> bool | None:
    """Fragments arrive, but they slow the tunnel a thousandfold. Only the receiver can tell."""
    misses = 0
    for _ in range(2 * TRIES):
        if (before := exchange(0)) is None:
            continue
        after = exchange(size)
        if after == before or (after is not None and size <= ALWAYS_WHOLE):
            return True
        misses += 1
        if misses == TRIES:
            return False
    return None
