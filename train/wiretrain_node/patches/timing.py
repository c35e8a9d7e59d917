"""Counts a worker's steps, and the time in which it waits for others. It changes nothing of the training."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from . import outcomes

# DDP times a step by itself only now and then. On a GPU it has to wait for the device to do so.
SECONDS_BETWEEN_SAMPLES = {"cpu": 0.25, "gpu": 5}
FEWEST_STEPS_BETWEEN_GPU_SAMPLES = 10
LOOK_SECONDS = 0.25


@dataclass
class Clock:
    """The seconds count from the first step."""

    began: float | None = None
    steps: int = 0
    on_gpu: bool = False
    gradients: float = 0  # Waiting for DDP's all-reduce, after the backward pass had ended.
    collectives: float = 0  # Inside the script's own collectives.
    exchanges: list[Callable[[], float]] = field(default_factory=list)  # Each gives DiLoCo's wait so far.

    def note_step(self, steps: int) -> None:
        self.steps = max(self.steps, steps)
        if not self.began:
            self.began = time.monotonic()
            outcomes.count()


CLOCK = Clock()
_models: WeakKeyDictionary[Any, tuple[int, float]] = WeakKeyDictionary()  # The iteration last seen, and when.
_steps: Counter[int] = Counter()  # By the id of the optimizer.


def count_step(optimizer: object, *_: object) -> None:
    """The job's steps are those of its busiest optimizer."""
    import torch  # Not at the top, as the script must be the first to import it.

    if not torch.compiler.is_compiling():
        _steps[id(optimizer)] += 1
        CLOCK.note_step(_steps[id(optimizer)])
        for model, (iteration, at) in list(_models.items()):
            if time.monotonic() - at > LOOK_SECONDS:
                _read_times(model, iteration, at)


def watch_model(initialize: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    initialize(model, *args, **kwargs)
    CLOCK.on_gpu |= getattr(model, "device_type", "cpu") != "cpu"
    _models[model] = 0, 0.0


def _read_times(model: Any, last: int, looked_at: float) -> None:
    """torch has no public way to DDP's timers. Without them, the wait for gradients counts as computing."""
    now = time.monotonic()
    try:
        times = model._get_ddp_logging_data()
        iteration = times.get("iteration", 0)
        if iteration > last and looked_at:
            waited = times["backward_comm_time"] - times["backward_compute_comm_overlap_time"]
            CLOCK.gradients += min((iteration - last) * max(0, waited) / 1e9, now - looked_at)
            steps = SECONDS_BETWEEN_SAMPLES["gpu" if CLOCK.on_gpu else "cpu"] * (iteration - last)
            fewest = FEWEST_STEPS_BETWEEN_GPU_SAMPLES if CLOCK.on_gpu else 1
            model._set_ddp_runtime_logging_sample_rate(max(fewest, int(steps / (now - looked_at))))
        if iteration > last or not looked_at:
            _models[model] = iteration, now
    except (AssertionError, AttributeError, KeyError):  # Some kinds of DDP have no logger.
        del _models[model]
