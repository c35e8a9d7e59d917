"""The worker that takes part in the rounds for the whole island."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import NamedTuple

from torch.optim import Optimizer

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import (
    IslandSettings,
    Offer,
    Training,
)

from ..events import fail, tell
from ..optimizers import has_checkpoint
from . import sharing
from .batches import FirstBatches
from .outer_state import OuterState
from .replica import UPDATE
from .sync_client import SyncClient

WAIT_SECONDS = 0.02
NOT_FINITE = "its weights are no longer finite, and were kept from the other islands."


class Turn(NamedTuple):
    """What all workers do with a model now."""

    settles: bool = False
    replaces: bool = False
    offers: bool = False
    goes_on: bool = False  # At the end of training, another turn follows.


class Shared:
    """By all models."""

    def __init__(self, settings: IslandSettings) -> None:
        self.settings, self.batches = settings, FirstBatches(is_comparable=settings["is_even"])
        self.first_model: str | None = None
        self.has_resumed, self.progress = False, 0
        self._told: tuple[bool, int] | None = None

    def tell_standing(self, in_step: bool, term: int) -> None:
        if (in_step, term) != self._told:
            self._told = in_step, term
            tell(in_step=in_step, term=term)


class LocalRankZero:
    def __init__(self, shared: Shared, model: str, workers: int, trainable: sharing.Trainable) -> None:
        self._shared, self._model, self._tensors = shared, model, trainable.tensors
        counted = trainable.steps_before
        if shared.first_model is None:  # A later model's optimizer may have counted this launch's steps.
            shared.first_model, shared.progress = model, counted or int(has_checkpoint())
            shared.has_resumed = bool(shared.progress)
        self._progress, self._is_uncounted = shared.progress, counted is None and has_checkpoint()
        self._step_times: deque[float] = deque(maxlen=15)
        self._step_seconds, self._left_at, self._lr = 0.0, math.inf, 0.0
        self._untold_steps = 0  # That the replica has not been told of, as another thread had the lock.
        self._offered_steps: int | None = None
        self._ends_by: float | None = None  # Once training is over: until when it waits for a first meeting.
        self._outer = OuterState(model, workers)
        self._client = SyncClient(self._outer, shared.settings, self._training)
        self._replica = self._client.replica

    def count_step(self, optimizer: Optimizer) -> None:
        """Only an island without the shared weights waits here."""
        replica, self._lr = self._replica, float(optimizer.param_groups[0].get("lr") or 0)
        self._progress, self._ends_by = self._progress + 1, None
        if self._left_at == math.inf:
            self._client.start()
        else:
            self._step_times.append(time.perf_counter() - self._left_at)
            self._step_seconds = median(self._step_times)
        self._shared.progress = self._progress
        self._shared.batches.end_step()
        replica.stepless_rounds = 0
        while replica.must_wait(time.monotonic()):
            time.sleep(WAIT_SECONDS)
        self._untold_steps += 1
        if self._is_uncounted and (version := replica.local["model_version"]):
            # Its optimizer counts no steps, so assume that its checkpoint is from its last contribution.
            self._is_uncounted, credit = False, version["credits"].get(self._shared.settings["host"])
            self._progress = max(self._progress, 1 + credit["progress"] if credit else 0)

    def begin_to_end(self, has_moved: bool) -> None:
        if has_moved:
            is_alone = os.environ["WIRETRAIN_ISLANDS"] == "1"
            self._ends_by = time.monotonic() + self._shared.settings["timeout"] * (not is_alone)
            self._client.news.set()

    @contextmanager
    def turn(self) -> Iterator[Turn]:
        """Training does not wait for an outer step that is being computed."""
        client, outer, replica = self._client, self._outer, self._replica
        if client.lock.acquire(blocking=outer.replaces or self._ends_by is not None):
            try:
                client.at_work_since = time.monotonic()
                self._offered_steps, self._untold_steps = replica.add_steps(self._untold_steps), 0
                settles, offers = outer.replaces or outer.is_owed, bool(self._offered_steps)
                yield Turn(settles, outer.replaces, offers, self._waits_for_a_round())
                outer.replaces = outer.is_owed = False
            finally:
                client.at_work_since = math.inf
                client.lock.release()
        else:
            yield Turn()
        version = replica.local["model_version"]
        self._shared.tell_standing(replica.is_in_step(time.monotonic()), version["term"] if version else 0)
        self._left_at = time.perf_counter()

    def offer(self, size: float) -> None:
        if not math.isfinite(size):
            fail(NOT_FINITE)
        offer = Offer(
            steps=self._offered_steps or 0,
            size=size,
            lr=self._lr,
            progress=self._progress,
            trained=sharing.count_trained(self._tensors),
            seconds=time.monotonic() - self._client.at_work_since,
        )
        self._replica.offer(UPDATE, offer)
        self._client.news.set()

    def part(self) -> None:
        self._client.part()

    def _waits_for_a_round(self) -> bool:
        if self._ends_by is None:
            return False
        replica, now = self._replica, time.monotonic()
        replica.stepless_rounds = 0
        is_worth_it = replica.has_unshared_steps or (not replica.has_merged and now < self._ends_by)
        return is_worth_it and replica.is_in_step(now)

    def _training(self) -> Training:
        return {
            "model": self._model,
            "first_model": str(self._shared.first_model),
            "batches": self._shared.batches.digest,
            "has_resumed": self._shared.has_resumed,
            "is_ending": self._ends_by is not None,
            "progress": self._progress,
            "step_seconds": self._step_seconds,
        }
