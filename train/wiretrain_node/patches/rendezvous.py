"""Shortens torchrun's pauses in a c10d rendezvous, which suit a thousand nodes and cost a few seconds."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

SHORTEST_SHARE, NODES_FOR_FULL_PAUSES = 0.1, 100


def pause_less(delay: Callable[..., None], seconds: float | tuple[float, float]) -> None:
    """A pair gives the range of a random pause."""
    nodes = next(int(word.partition("=")[2]) for word in sys.argv if word.startswith("--nnodes="))
    share = min(1, max(SHORTEST_SHARE, nodes / NODES_FOR_FULL_PAUSES))
    delay((share * seconds[0], share * seconds[1]) if isinstance(seconds, tuple) else share * seconds)


def read_afresh(run: Callable[..., None], executor: Any, *args: Any, **kwargs: Any) -> None:
    """torchrun keeps what it has read for a second. That still spares the link once the workers run."""
    holder = executor._state_holder
    kept, holder._cache_duration = holder._cache_duration, 0
    try:
        run(executor, *args, **kwargs)
    finally:
        holder._cache_duration = kept
