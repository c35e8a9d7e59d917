"""What happens on the thread that trains: between two steps, the model meets the shared weights."""

from __future__ import annotations

import atexit
import math
import os
import time
import zlib
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from statistics import median

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import (
    IslandSettings,
    Offer,
    Training,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.schema import parse
from wiretrain_torch.outer import split
from wiretrain_torch.weights import Weights

from ..copies import check_for_copies
from ..events import fail, refuse, tell
from . import sharing
from .batches import FirstBatches
from .outer_state import OuterState
from .sync_client import SyncClient

WAIT_SECONDS = 0.02
CAPTURED = "job_islands does not work with an optimizer's step inside a CUDA graph. Capture only the passes."
NOT_FINITE = "its weights are no longer finite, and were kept from the other islands."


class Island:
    """In every worker. Local rank 0 takes part in the rounds, and broadcasts what they change."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        parameters = sharing.parameters_of(optimizers)
        self._weights = Weights(parameters)
        self._known = {id(parameter) for parameter in parameters}
        self._stepped: set[int] = set()
        self._checked: set[int] = set()
        self._local_group = None
        with torch.no_grad():
            sharing.check(self._weights)
        if dist.is_initialized() and dist.get_world_size() > 1:
            self._local_group = dist.new_group(backend="gloo", timeout=timedelta(days=20))
        is_first = self._local_group is None or dist.get_rank() == 0
        self._rank_0 = LocalRankZero(self._weights, optimizers) if is_first else None

    def after_step(self, optimizer: Optimizer) -> None:
        """With several optimizers, a step is over when one of them comes again."""
        if self._stepped and id(optimizer) not in self._stepped:
            self._stepped.add(id(optimizer))
            self._check(optimizer)
            return
        self._stepped = {id(optimizer)}
        self._check(optimizer)
        with torch.no_grad(), torch.autocast(self._weights.device.type, enabled=False):
            has_changed = bool(self._rank_0 and self._rank_0.after_step(optimizer))
            if self._local_group is not None:
                self._broadcast(has_changed)

    def _check(self, optimizer: Optimizer) -> None:
        if not all(id(each) in self._known for group in optimizer.param_groups for each in group["params"]):
            refuse("job_islands needs all that the script trains to be in its optimizers by the first step.")
        if self._weights.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            refuse(CAPTURED)
        if id(optimizer) not in self._checked:
            self._checked.add(id(optimizer))
            check_for_copies(optimizer, "job_islands")

    def _broadcast(self, has_changed: bool) -> None:
        flag, weights = torch.tensor([has_changed], dtype=torch.uint8, device="cpu"), self._weights
        dist.broadcast(flag, 0, group=self._local_group)
        for span in split(weights.count, 1)[0] if flag.item() else ():
            dist.broadcast(values := weights.read(span), 0)
            weights.write(span, values)


class LocalRankZero:
    """The worker that takes part in the rounds for the whole island."""

    def __init__(self, weights: Weights, optimizers: Sequence[Optimizer]) -> None:
        settings = parse(IslandSettings, os.environ["WIRETRAIN_ROUNDS"])
        shapes = [(tuple(parameter.shape), parameter.dtype) for parameter in weights.parameters]
        self._weights, self._model = weights, str(zlib.crc32(repr(shapes).encode()))
        counted, resumes = _steps_before(optimizers), int(os.environ.get("WIRETRAIN_RESUMES", "0"))
        self._progress, self._host = counted or resumes, settings["host"]
        self._is_uncounted = counted is None and bool(resumes)
        self._has_resumed = bool(self._progress)
        self._step_times: deque[float] = deque(maxlen=15)
        self._step_seconds, self._left_at = 0.0, math.inf
        self._untold_steps = 0  # That the replica has not been told of, as another thread had the lock.
        self._told: tuple[bool, int] | None = None
        self._batches = FirstBatches(is_comparable=settings["is_even"])
        self._outer = OuterState(weights, settings["bits"])
        self._client, self._pid = SyncClient(self._outer, settings, self._training), os.getpid()
        self._replica = self._client.replica

    def after_step(self, optimizer: Optimizer) -> bool:
        """Return whether the weights have changed. Only an island without the shared ones waits here."""
        client, replica, has_changed = self._client, self._replica, False
        self._progress += 1
        if self._left_at == math.inf:
            if not self._is_finite():
                fail(NOT_FINITE)
            client.start()
            atexit.register(self._part)
        else:
            self._step_times.append(time.perf_counter() - self._left_at)
            self._step_seconds = median(self._step_times)
        self._batches.end_step()
        replica.stepless_rounds = 0
        while replica.must_wait(time.monotonic()):
            time.sleep(WAIT_SECONDS)
        self._untold_steps += 1
        if self._is_uncounted and (version := replica.local["model_version"]):
            # Its optimizer counts no steps, so assume that its checkpoint is from its last contribution.
            self._is_uncounted, credit = False, version["credits"].get(self._host)
            self._progress += credit["progress"] if credit else 0
        if client.lock.acquire(blocking=self._outer.replaces):
            try:
                client.at_work_since = time.monotonic()
                has_changed = self._meet(optimizer)
            finally:
                client.at_work_since = math.inf
                client.lock.release()
        self._tell_standing()
        self._left_at = time.perf_counter()
        return has_changed

    def _meet(self, optimizer: Optimizer) -> bool:
        began = time.perf_counter()
        steps, self._untold_steps = self._replica.add_steps(self._untold_steps), 0
        has_changed = self._outer.settle()
        if steps:
            delta, size = self._outer.update()
            if not math.isfinite(size):
                fail(NOT_FINITE)
            offer = Offer(
                steps=steps,
                size=size,
                lr=float(optimizer.param_groups[0].get("lr") or 0),
                progress=self._progress,
                trained=sharing.count_trained(self._weights),
                seconds=time.perf_counter() - began,
            )
            self._replica.offer(delta, offer)
            self._client.news.set()
        return has_changed

    def _is_finite(self) -> bool:
        return all(bool(parameter.isfinite().all()) for parameter in self._weights.parameters)

    def _tell_standing(self) -> None:
        version = self._replica.local["model_version"]
        if (
            standing := (self._replica.is_in_step(time.monotonic()), version["term"] if version else 0)
        ) != self._told:
            self._told = standing
            tell(in_step=standing[0], term=standing[1])

    def _training(self) -> Training:
        return {
            "model": self._model,
            "batches": self._batches.digest,
            "has_resumed": self._has_resumed,
            "progress": self._progress,
            "step_seconds": self._step_seconds,
        }

    def _part(self) -> None:
        if os.getpid() == self._pid:
            self._client.part()
            if not self._is_finite():
                tell(problem=NOT_FINITE)


def _steps_before(optimizers: Sequence[Optimizer]) -> int | None:
    """None if they count no steps, as SGD does not. A GradScaler may have skipped the first."""
    states = (state for optimizer in optimizers for state in list(optimizer.state.values())[:1])
    return max((max(0, int(state["step"]) - 1) for state in states if "step" in state), default=None)
