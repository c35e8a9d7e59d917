"""Gives each island its own order of the batches, and its own noise."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

SEED_STRIDE = 1_000_003  # A sampler adds its epoch to its seed.
RESEEDED: set[type] = set()  # The samplers from which this island has drawn an order of its own.


def reseed(iterate: Callable[[Any], Iterator[int]], sampler: Any) -> Iterator[int]:
    """Give each island but the first an order of its own. Trainer, Accelerate and Lightning use samplers."""
    offset = SEED_STRIDE * int(os.environ["WIRETRAIN_ISLAND"])
    return _reseeded(iterate, sampler, offset) if offset else iterate(sampler)


def reseed_noise() -> None:
    """At the first step, by when the script has drawn what must be alike, such as its split of the data."""
    if offset := SEED_STRIDE * int(os.environ["WIRETRAIN_ISLAND"]):
        torch = sys.modules["torch"]
        torch.manual_seed(int(torch.randint(2**62, (), device="cpu")) + offset)


def _reseeded(iterate: Callable[[Any], Iterator[int]], sampler: Any, offset: int) -> Iterator[int]:
    """Through a copy, so that what the script saves and sets of its sampler keeps its meaning."""
    if getattr(sampler, "shuffle", True):
        RESEEDED.add(type(sampler))
    torch, own = sys.modules["torch"], copy.copy(sampler)
    if isinstance(sampler, torch.utils.data.DistributedSampler):
        own.seed += offset
    else:
        device = getattr(sampler.generator, "device", "cpu")
        seed = torch.randint(2**62, (), generator=sampler.generator, device=device)
        own.generator = torch.Generator(device).manual_seed(int(seed) + offset)
    yield from iterate(own)
