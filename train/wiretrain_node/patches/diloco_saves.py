"""Has torch's distributed checkpoint save one host's model, where it would take tensors from each in turn."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any


def from_first_host(plans: Sequence[Any], first_ranks: Collection[int]) -> list[Any]:
    """`plans` has each rank's. The other hosts still write what the first host does not hold whole."""
    chunks: dict[str, dict[object, float]] = {}  # By name and offset, their shares of the tensor.
    for item in (item for rank in first_ranks for item in plans[rank].items if item.tensor_data):
        chunk, count = item.tensor_data.chunk, math.prod(item.tensor_data.size)
        chunks.setdefault(item.index.fqn, {})[chunk.offsets, chunk.sizes] = (
            math.prod(chunk.sizes) / count if count else 1
        )
    whole = {name for name, shares in chunks.items() if math.isclose(sum(shares.values()), 1)}
    return [
        plan
        if rank in first_ranks
        else dataclasses.replace(plan, items=[item for item in plan.items if item.index.fqn not in whole])
        for rank, plan in enumerate(plans)
    ]
