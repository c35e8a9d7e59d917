"""Sees when Trainer, Accelerate or Lightning has finished, so that hosts merge before the last save."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# Every worker calls them. Each does nothing unless its model has made steps since it was last called.
MERGES: list[Callable[[], None]] = []


def merge() -> None:
    for each in MERGES:
        each()


def after_trainers_event(call_event: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Trainer evaluates and saves after the event that has decided to stop."""
    control = call_event(*args, **kwargs)
    if getattr(control, "should_training_stop", False):
        merge()
    return control


def before_accelerates_end(end_training: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    merge()
    return end_training(*args, **kwargs)


def before_lightnings_hook(
    call: Callable[..., Any], trainer: Any, hook_name: str, *args: Any, **kwargs: Any
) -> Any:
    """Its checkpoints are written by callbacks."""
    if hook_name == "on_train_end" or (hook_name == "on_train_batch_end" and _is_last_batch(trainer)):
        merge()
    return call(trainer, hook_name, *args, **kwargs)


def _is_last_batch(trainer: Any) -> bool:
    ends_epoch = (
        trainer.is_last_batch or trainer.fit_loop.epoch_loop.batch_idx + 1 == trainer.num_training_batches
    )
    return bool(
        0 <= trainer.max_steps <= trainer.global_step
        or (ends_epoch and trainer.current_epoch + 1 == trainer.max_epochs)
    )
