"""Applies job_compression to every DDP model of a script that knows nothing of it."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from .events import say, tell

METHOD = "WIRETRAIN_COMPRESSION"
POWERSGD_RANK = "WIRETRAIN_POWERSGD_RANK"
POWERSGD_START = "WIRETRAIN_POWERSGD_START"

Hook = Callable[[Any, Any], Any]


class Slot:
    """DDP accepts only one hook. This one forwards to ours, until the script registers its own."""

    def __init__(self, group: Any) -> None:
        self.taken = self._announced = False
        self._group, self._method = group, os.environ[METHOD]
        self._state, self._hook = _torchs_hook(self._method, group)

    def take(self, state: object, hook: Hook) -> None:
        self.taken, self._announced = True, False
        self._state, self._hook = state, hook

    def run(self, bucket: Any) -> Any:
        if not self._announced:
            self._announced = True
            tell(compressed=not self.taken)
            _say("leaves a model's own hook alone" if self.taken else f"sends gradients as {self._method}")
        if bucket.buffer().is_sparse and not self.taken:
            if self._method == "powersgd":  # It counts steps by their last bucket, which may be this one.
                self._state.maybe_increase_iter(bucket)
            return _hooks().default_hooks.allreduce_hook(self._group, bucket)
        return self._hook(self._state, bucket)


class WithoutScalars:
    """A bucket for PowerSGD's hook, which takes the first dimension of every gradient."""

    def __init__(self, bucket: Any) -> None:
        self._bucket = bucket

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bucket, name)

    def gradients(self) -> list[Any]:
        return [each if each.dim() else each.view(1) for each in self._bucket.gradients()]


def _hooks() -> Any:
    return importlib.import_module("torch.distributed.algorithms.ddp_comm_hooks")


def _torchs_hook(method: str, group: Any) -> tuple[Any, Hook]:
    if method != "powersgd":
        return group, getattr(_hooks().default_hooks, f"{method}_compress_hook")
    powersgd, torch = _hooks().powerSGD_hook, sys.modules["torch"]
    state = powersgd.PowerSGDState(
        group,
        matrix_approximation_rank=int(os.environ[POWERSGD_RANK]),
        start_powerSGD_iter=int(os.environ[POWERSGD_START]),
        orthogonalization_epsilon=1e-8,  # Without it, a gradient of zeros is divided by zero.
    )

    def forget_overflow(index: int, done: Any) -> Any:
        """GradScaler skips a step that overflows, but PowerSGD would carry it into all later ones."""
        if not done.value().isfinite().all():
            for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
                memory.pop(index, None)
        return done.value()

    def hook(state: Any, bucket: Any) -> Any:
        has_begun = state.iter >= state.start_powerSGD_iter
        # It seeds every device alike on all ranks, and restores only the CPU's generator.
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(gpus, device_type="cuda"):
            future = powersgd.powerSGD_hook(state, WithoutScalars(bucket))
        if has_begun:
            future = future.then(functools.partial(forget_overflow, bucket.index()))
        # On Gloo, the callbacks of two buckets would start their collectives in no fixed order.
        if not bucket.buffer().is_cuda or group.name() == "gloo":
            future.wait()
        return future

    return state, hook


_slots: WeakKeyDictionary[object, Slot] = WeakKeyDictionary()  # Not in the model, which may be pickled.


def _say(what: str) -> None:
    say(f"job_compression {what}.")


def add_slot(initialize: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    initialize(model, *args, **kwargs)
    if getattr(model, "compresses_itself", False):
        _say("leaves DiLoCo alone, which has its own")
    elif getattr(model, "_comm_hooks", None):  # DDP's mixed_precision has registered one.
        _say("leaves a model's own hook alone")
    elif getattr(model, "_use_python_reducer", False):
        _say("has no effect with torch.compile's python_reducer")
    elif hasattr(model, "reducer"):
        _slots[model] = Slot(model.process_group)
        sys.modules["torch.distributed"]._register_comm_hook(model.reducer, _slots[model], Slot.run)


def register_hook(register: Callable[..., None], model: Any, state: object, hook: Hook) -> None:
    if model in _slots and not _slots[model].taken:
        model._check_comm_hook(hook)
        getattr(model, "_comm_hooks", []).append((hook, state))
        _slots[model].take(state, hook)
    else:
        register(model, state, hook)


def register_builtin_hook(register: Callable[..., None], model: Any, comm_hook_type: Any) -> None:
    if model in _slots and not _slots[model].taken:
        hook = getattr(_hooks().default_hooks, f"{comm_hook_type.name.lower()}_hook")
        _slots[model].take(model.process_group, hook)
    else:
        register(model, comm_hook_type)
