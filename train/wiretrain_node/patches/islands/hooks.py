"""Finds a script's optimizers and samplers. A host with one GPU may have no DDP model to find."""

from __future__ import annotations

import copy
import functools
import os
import sys
from collections.abc import Callable, Iterator
from itertools import count
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from ..diloco import check_torch
from ..events import refuse

SEED_STRIDE = 1_000_003  # A sampler adds its epoch to its seed.
RESEEDED: set[type] = set()  # The samplers from which this island has drawn an order of its own.


def watch_optimizers(module: ModuleType) -> None:
    """torch is still being imported, so all that needs it waits for the first step."""
    made: WeakValueDictionary[int, Any] = WeakValueDictionary()
    numbers, initialize = count(), module.Optimizer.__init__
    found: list[Callable[[Any], None]] = []

    @functools.wraps(initialize)
    def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        initialize(optimizer, *args, **kwargs)
        made[next(numbers)] = optimizer
        if not found:
            found.append(sys.modules["torch"].compiler.disable(_stepper(made)))

    def after_step(optimizer: Any, *_: object) -> None:
        for step in found:
            step(optimizer)

    module.Optimizer.__init__ = __init__
    module.register_optimizer_step_post_hook(after_step)


def _stepper(made: WeakValueDictionary[int, Any]) -> Callable[[Any], None]:
    islands: list[Any] = []

    def step(optimizer: Any) -> None:
        if any(vars(each).get("optim") is optimizer for each in made.values()):
            return  # ZeroRedundancyOptimizer has yet to hand this part of its step to the other workers.
        if not islands:
            check_torch("job_islands")
            from .island import Island

            islands.append(Island([*made.values(), optimizer]))
        islands[0].after_step(optimizer)

    return step


def refuse_joins(module: ModuleType) -> None:
    initialize = module.Join.__init__

    @functools.wraps(initialize)
    def __init__(join: Any, *args: Any, **kwargs: Any) -> None:
        initialize(join, *args, **kwargs)
        if join._enable and join._world_size > 1:
            refuse("job_islands does not work with DDP's join, as an island's workers must step together.")

    module.Join.__init__ = __init__


def reseed_torch(data: ModuleType) -> None:
    """Trainer, Accelerate and Lightning build on these. One that does not shuffle is left alone."""
    for sampler in (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler):
        _reseed(sampler)
    _reseed(data.DistributedSampler)


def reseed_transformers(utils: ModuleType) -> None:
    for name in ("LengthGroupedSampler", "DistributedLengthGroupedSampler"):
        if hasattr(utils, name):
            _reseed(getattr(utils, name))


def _reseed(kind: Any) -> None:
    """Through a copy, so that what the script saves and sets of its sampler keeps its meaning."""
    iterate, offset = kind.__iter__, SEED_STRIDE * int(os.environ["WIRETRAIN_ISLAND"])

    @functools.wraps(iterate)
    def __iter__(sampler: Any) -> Iterator[int]:
        if getattr(sampler, "shuffle", True):
            RESEEDED.add(kind)
        torch, own = sys.modules["torch"], copy.copy(sampler)
        if isinstance(sampler, torch.utils.data.DistributedSampler):
            own.seed += offset
        else:
            device = getattr(sampler.generator, "device", "cpu")
            seed = torch.randint(2**62, (), generator=sampler.generator, device=device)
            own.generator = torch.Generator(device).manual_seed(int(seed) + offset)
        yield from iterate(own)

    if offset:
        kind.__iter__ = __iter__
