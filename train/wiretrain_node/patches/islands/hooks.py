"""Finds a script's optimizers. A host with one GPU may have no DDP model to find."""

from __future__ import annotations

import sys
from collections.abc import Callable
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from ..diloco import check_torch
from ..events import refuse

_optimizers: WeakValueDictionary[int, Any] = WeakValueDictionary()  # In the order of their making.
_numbers = count()
_steppers: list[Callable[[Any], None]] = []  # Filled by the first optimizer, as it needs torch.compile.


def note_optimizer(initialize: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    initialize(optimizer, *args, **kwargs)
    _optimizers[next(_numbers)] = optimizer
    if not _steppers:
        _steppers.append(sys.modules["torch"].compiler.disable(_stepper(_optimizers)))


def after_step(optimizer: Any, *_: object) -> None:
    for step in _steppers:
        step(optimizer)


def ignore_step(initialise_state: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """torch's distributed checkpoint makes a step without effect, just before it loads the weights."""
    steppers, _steppers[:] = list(_steppers), []
    try:
        initialise_state(*args, **kwargs)
    finally:
        _steppers[:] = steppers


def _stepper(made: WeakValueDictionary[int, Any]) -> Callable[[Any], None]:
    islands: list[Any] = []

    def step(optimizer: Any) -> None:
        if any(vars(each).get("optim") is optimizer for each in made.values()):
            return  # ZeroRedundancyOptimizer has yet to hand this part of its step to the other workers.
        if not islands:
            check_torch("job_islands")
            from .island import Island

            islands.append(Island())
        islands[0].after_step(optimizer, made.values())

    return step


def refuse_join(initialize: Callable[..., None], join: Any, /, *args: Any, **kwargs: Any) -> None:
    initialize(join, *args, **kwargs)
    if join._enable and join._world_size > 1:
        refuse("job_islands does not work with DDP's join, as an island's workers must step together.")
