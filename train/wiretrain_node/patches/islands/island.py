"""On the thread that trains, in every worker: between two steps, a model meets the shared weights."""

from __future__ import annotations

import atexit
import os
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from datetime import timedelta
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import IslandSettings
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.schema import parse
from wiretrain_torch.diloco.alike import take_from_rank_0
from wiretrain_torch.diloco.hosts import side_group
from wiretrain_torch.diloco.layout import PARTS, hidden_matrices, pack
from wiretrain_torch.diloco.outer import Outer
from wiretrain_torch.diloco.rule import rule_for
from wiretrain_torch.diloco.shards import shard_of
from wiretrain_torch.diloco.undoing import UNDONE
from wiretrain_torch.diloco.weights import Weights

from ...transport import calls
from ...transport.dial import local_address
from .. import endings
from ..events import fail, refuse, tell
from ..optimizers import parameters_of, warn_of_copies
from . import samplers, share, sharing
from .local_rank_0 import NOT_FINITE, WAIT_SECONDS, LocalRankZero, Shared, Turn
from .tensor_store import TensorStore

CAPTURED = "job_islands does not work with an optimizer's step inside a CUDA graph. Capture only the passes."


class Island:
    """Each model has rounds of its own. One whose optimizers come to hold more counts as a new model."""

    def __init__(self) -> None:
        self.settings, self._pid = parse(IslandSettings, os.environ["WIRETRAIN_ROUNDS"]), os.getpid()
        self.rank, self.workers = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self._local = side_group(list(range(self.workers)), timedelta(days=20)) if self.workers > 1 else None
        self.store = TensorStore(routes := calls.Routes(), self.rank, self.workers, self.settings["timeout"])
        self.shares: dict[str, share.Share] = {}
        share.add_routes(routes, self.shares)
        calls.Server(routes, local_address(f"share-{self.rank}"))
        self.shared = Shared(self.settings) if self.rank == 0 else None
        self._models: list[Model] = []
        # With its number of tensors when it was last looked at.
        self._known: WeakKeyDictionary[Optimizer, tuple[int, Model]] = WeakKeyDictionary()
        self._digests: Counter[str] = Counter()
        samplers.reseed_noise()
        endings.MERGES.append(self._merge)
        atexit.register(self._part)

    def after_step(self, optimizer: Optimizer, all_optimizers: Iterable[Optimizer]) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
            refuse(CAPTURED)
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        counted, model = self._known.get(optimizer, (0, None))
        if model is None or counted != count or model not in self._models:
            warn_of_copies(optimizer, "job_islands")
            self._known[optimizer] = count, (model := self._model_of(optimizer, all_optimizers))
        model.after_step(optimizer)

    def add_up(self, *numbers: float) -> list[float]:
        """Over the island's workers."""
        if self._local is None:
            return list(numbers)
        self._local.allreduce([total := torch.tensor(numbers, dtype=torch.float64, device="cpu")]).wait()
        return total.tolist()

    def _model_of(self, optimizer: Optimizer, all_optimizers: Iterable[Optimizer]) -> Model:
        held = set(map(id, parameters_of(optimizer)))
        if model := next((each for each in self._models if held <= each.ids), None):
            return model
        trainable = sharing.find(optimizer, all_optimizers)
        sharing.check(trainable.tensors)
        for old in [each for each in self._models if each.ids.intersection(map(id, trainable.tensors))]:
            self._models.remove(old)
            old.part()
        digest = trainable.digest()
        self._digests[digest] += 1
        self._models.append(Model(self, f"{digest}-{self._digests[digest]}", trainable))
        return self._models[-1]

    def _merge(self) -> None:
        for model in self._models:
            model.merge()

    def _part(self) -> None:
        if os.getpid() == self._pid:
            for model in self._models:
                if not model.is_finite():
                    tell(problem=NOT_FINITE)
                model.part()


class Model:
    def __init__(self, island: Island, name: str, trainable: sharing.Trainable) -> None:
        self._island, self._name, self._trainable = island, name, trainable
        self.ids, self._stepped, self._has_moved = set(map(id, trainable.tensors)), set[int](), False
        if not self.is_finite():
            fail(NOT_FINITE)
        # All islands must pack alike, whatever their numbers of workers.
        pieces = pack(trainable.tensors, hidden_matrices(trainable.models), PARTS)
        group = dist.group.WORLD if island.workers > 1 else None
        self._outer = Outer(Weights(trainable.tensors, group, lambda piece: piece.number), pieces)
        self._outer.rebase()
        self._share = share.Share(
            name,
            self._outer,
            rule_for(trainable.tensors, trainable.models),
            island.store,
            trainable.frozen() if island.shared else [],
        )
        island.shares[name] = self._share
        island.add_up(0)  # Local rank 0 may call all workers now.
        self._rank_0 = island.shared and LocalRankZero(island.shared, name, island.workers, trainable)

    def after_step(self, optimizer: Optimizer) -> None:
        """With several optimizers, a step is over when one of them comes again."""
        is_next = not self._stepped or id(optimizer) in self._stepped
        self._stepped = {id(optimizer)} if is_next else self._stepped | {id(optimizer)}
        if not is_next:
            return
        if self._outer.witness.is_undone():
            refuse(UNDONE)
        if self._rank_0:
            self._rank_0.count_step(optimizer)
        self._has_moved = True
        self._meet()

    def merge(self) -> None:
        """Wait until the model is the outcome of a round with its last steps in it."""
        if self._rank_0:
            self._rank_0.begin_to_end(self._has_moved)
        while self._has_moved and self._meet().goes_on:
            time.sleep(WAIT_SECONDS)
        self._has_moved = False

    def part(self) -> None:
        """It waits for no other worker, as this one may be failing."""
        if self._rank_0:
            self._rank_0.part()
        self._island.shares.pop(self._name).close()

    def is_finite(self) -> bool:
        return all(bool(shard_of(tensor).numbers.isfinite().all()) for tensor in self._trainable.tensors)

    def _meet(self) -> Turn:
        island, outer, rank_0 = self._island, self._outer, self._rank_0
        with rank_0.turn() if rank_0 else nullcontext(Turn()) as own:
            turn, squares = Turn(*map(bool, island.add_up(*own))), 0.0
            if turn.settles:
                outer.settle(outer.pieces, replaces=turn.replaces)
                self._share.frozen = self._trainable.frozen() if rank_0 else []
            if turn.replaces:
                self._share.settle_frozen()
                if island.workers > 1:
                    take_from_rank_0(self._trainable.frozen())
            if turn.offers:
                self._share.updates = outer.send(outer.pieces, island.settings["bits"])
                squares = sum(float(each.lengths.square().sum()) for each in self._share.updates.values())
            if turn.settles or turn.offers:  # Also so that no worker is still at work when the turn ends.
                (squares,) = island.add_up(squares)
            if rank_0 and turn.offers:
                rank_0.offer(squares**0.5)
        return turn
