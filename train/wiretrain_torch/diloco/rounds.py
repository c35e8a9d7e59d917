"""Rounds among the hosts of one torch world, which take the same steps. Every rank makes the same calls."""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .exchange import Lane
from .hosts import Hosts, side_group
from .layout import PARTS, Piece, hidden_matrices, pack
from .outer import Outer, Update
from .rule import MEAN, Rule, rule_for
from .schedule import Schedule, Times
from .undoing import UNDONE
from .weights import Guard, Weights

# A move this many times the usual size does not come from training: the script has loaded other weights.
JUMP = 10
EXIT_WAIT_SECONDS = 30
# A host also leaves its loop if it fails or is told to stop. Its launcher then ends the others within this.
GRACE_SECONDS = 15
EXCHANGE, MERGE, BARRIER, END = range(4)
DOINGS = ("trains on", "has finished training", "waits at a barrier", "has ended")
OUT_OF_STEP = (
    "the hosts have not taken the same steps: rank {} {} after step {}, and rank {} {} after step {}. Under "
    "DiLoCo each host has other weights, so decide when to stop from a value that is reduced across ranks."
)


class Settings(NamedTuple):
    every: int | None  # None follows the measured times.
    overlap: int | None = None
    bits: int = 8
    lr: float | None = None  # Of the outer step. None suits it to the model.
    momentum: float | None = None
    warmup: int = 0  # Steps in which the outer step is a plain mean.


class Report(NamedTuple):
    """What each host says before each exchange."""

    doing: float
    steps: float
    has_jumped: float = 0
    step: float = 0  # The Times of the exchange before.
    work: float = 0
    link: float = 0
    call: float = 0  # That the reports took. For the host that came last, it is the link's time too.


class PendingExchange(NamedTuple):
    part: int
    began: int
    due: int  # The step at which its result is applied.
    results: list[Future[Report]]  # Of this worker's lanes.
    work: float


class Rounds:
    def __init__(
        self,
        model: nn.Module,
        tensors: Sequence[Tensor],
        hosts: Hosts,
        settings: Settings,
        refuse: Callable[[str], NoReturn],
    ) -> None:
        """`tensors` are those of the `model` that may be trained. Any thread may call `refuse`."""
        self.steps = 0
        self.waited = self.worked = 0.0  # Seconds, in all.
        self.tensors, self._model, self._hidden = tensors, model, hidden_matrices([model])
        self._hosts, self._settings, self._refuse = hosts, settings, refuse
        self._lanes = {number: Lane(group, hosts.shares) for number, group in hosts.connect_lanes().items()}
        self._local = side_group(hosts.own_ranks, hosts.timeout)
        self._pending: deque[PendingExchange] = deque()
        self._step_times: deque[float] = deque(maxlen=50)
        self._left_at: float | None = None
        self._links, self._work = dict.fromkeys(self._lanes, (0.0, 0.0)), 0.0
        self._called_at, self._pid = 0, os.getpid()
        self.track([index for index, tensor in enumerate(tensors) if tensor.requires_grad])
        atexit.register(self.close)

    @property
    def behind(self) -> int:
        """The weights hold all of the other hosts' steps but so many."""
        return self.steps - min(self._merged)

    @property
    def has_met(self) -> bool:
        """Whether each part has been exchanged."""
        return min(self._merged) > self._resumed_at

    def rule(self) -> Rule:
        rule, settings = rule_for(self.outer.weights.tensors, [self._model]), self._settings
        momentum = rule.momentum if settings.momentum is None else settings.momentum
        return rule._replace(lr=settings.lr or rule.lr, momentum=momentum)

    def track(self, trained: list[int]) -> None:
        """Share the tensors with these indices from now on. `rebase` must follow."""
        self.trained, tensors, settings = trained, [self.tensors[index] for index in trained], self._settings
        pieces = pack(tensors, self._hidden, PARTS * self._hosts.lanes)
        self._rule: Rule | None = None
        self.outer = Outer(Weights(tensors, self._hosts.own, self._lane_of), pieces)
        parts = ([piece for piece in pieces if piece.number % PARTS == part] for part in range(PARTS))
        self._parts = list(filter(None, parts))
        self.schedule = Schedule(len(self._parts), settings.every, settings.overlap)
        self._usual: dict[tuple[int, int], float] = {}  # The size of a move, by lane and part.
        self._jumped: set[int] = set()  # These parts send what rounding has left of the jump at 8 bits.
        for lane in self._lanes.values():
            lane.errors.clear()
        self.resume(self.steps)

    def follow_unfreezing(self, guard: Guard = nullcontext) -> bool:
        """Call it before a training pass. Return whether more tensors are tracked now."""
        trained = {index for index, tensor in enumerate(self.tensors) if tensor.requires_grad}
        if has_grown := not trained.issubset(self.trained):
            self.merge(guard)
            self.track(sorted(trained.union(self.trained)))
        return has_grown

    def resume(self, steps: int) -> None:
        """Go on from a step after which the hosts' weights are the same."""
        self.steps, self._resumed_at, self._merged = steps, steps, [steps] * len(self._parts)
        self.schedule.resume(steps)

    def step(self, guard: Guard = nullcontext) -> None:
        """Weights change only under `guard`."""
        if self.outer.witness.is_undone():
            self._refuse(UNDONE)
        self.steps += 1
        turns = self.schedule.advance()
        if turns or self._is_one_due():
            self.outer.wait()  # Or the end of the script's own step would count as our work.
        if self._left_at is not None:
            self._step_times.append(time.perf_counter() - self._left_at)
        while self._is_one_due() or any(pending.part in turns for pending in self._pending):
            self._land(self._pending.popleft(), guard)
        for part in turns:
            self._pending.append(self._begin(part, EXCHANGE))
        while self._is_one_due():
            self._land(self._pending.popleft(), guard)
        self._left_at = time.perf_counter()

    def complete(self, guard: Guard = nullcontext) -> None:
        while self._pending:
            self._land(self._pending.popleft(), guard)

    def merge(self, guard: Guard = nullcontext) -> None:
        """Give every rank the hosts' mean."""
        self.complete(guard)
        for pending in [self._begin(part, MERGE) for part in range(len(self._parts))]:
            self._land(pending, guard, is_merge=True)
        self._left_at = None

    def call_roll(self, doing: int) -> list[Future[list[Report]]]:
        """Without waiting. A host that has left its loop early would otherwise only seem to hang."""
        is_due, self._called_at = doing == END or self._called_at != self.steps, self.steps
        report = Report(doing, self.steps)
        return [lane.submit(partial(self._hear, lane, report)) for lane in self._lanes.values() if is_due]

    def close(self) -> None:
        """Unless the script has failed, complete the last exchanges, which slower hosts still wait for."""
        atexit.unregister(self.close)
        if os.getpid() == self._pid and not hasattr(sys, "last_value"):
            wait(self.call_roll(END), EXIT_WAIT_SECONDS)
        for lane in self._lanes.values():
            lane.close()

    def _lane_of(self, piece: Piece) -> int:
        return piece.number // PARTS % self._hosts.lanes

    def _is_one_due(self) -> bool:
        return bool(self._pending) and self._pending[0].due <= self.steps

    def _begin(self, part: int, doing: int) -> PendingExchange:
        settings, worked, results = self._settings, self.worked, []
        self._rule = self._rule or self.rule()
        bits = 8 if doing == MERGE or part in self._jumped else settings.bits
        rule = MEAN if doing == MERGE or self.steps <= settings.warmup else self._rule
        with self._working():
            sent = self.outer.send(self._parts[part], bits)
        for number, lane in self._lanes.items():
            updates = {
                piece: sent[piece.number] for piece in self._parts[part] if self._lane_of(piece) == number
            }
            has_jumped = self._has_jumped((number, part), updates)
            report = Report(doing, self.steps, has_jumped, median(self._step_times or [0.0]), self._work)
            results.append(lane.submit(partial(self._exchange, number, report, updates, bits, rule)))
        return PendingExchange(
            part, self.steps, self.steps + self.schedule.overlap, results, self.worked - worked
        )

    def _has_jumped(self, key: tuple[int, int], updates: Mapping[Piece, Update]) -> bool:
        size = sum(float(each.lengths.square().sum()) for each in updates.values()) ** 0.5
        usual = self._usual.get(key) or size
        self._usual[key] = min(size, 2 * usual)  # So a lasting change is accepted in a few rounds.
        return bool(size > JUMP * usual)

    def _exchange(
        self, number: int, report: Report, updates: dict[Piece, Update], bits: int, rule: Rule
    ) -> Report:
        """On the lane's thread. Return the worst of the hosts' reports."""
        lane, (link, call), began = self._lanes[number], self._links[number], time.perf_counter()
        reports = self._hear(lane, report._replace(link=link, call=call))
        worst = Report(*map(max, zip(*reports)))._replace(call=min(each.call for each in reports))
        heard, sent = time.perf_counter(), {piece.number: update for piece, update in updates.items()}
        self.outer.step(lane.means(self.outer, updates, bits), sent, MEAN if worst.has_jumped else rule)
        self._links[number] = time.perf_counter() - heard, heard - began
        return worst

    def _hear(self, lane: Lane, report: Report) -> list[Report]:
        reports = [Report(*each) for each in lane.gather(report)]
        places = [
            (ranks[0], DOINGS[int(r.doing)], int(r.steps)) for ranks, r in zip(self._hosts.ranks, reports)
        ]
        if report.doing != END and (
            odd := next((each for each in places if each[1:] != places[0][1:]), None)
        ):
            time.sleep(GRACE_SECONDS)
            self._refuse(OUT_OF_STEP.format(*places[0], *odd))
        return reports

    def _land(self, pending: PendingExchange, guard: Guard, *, is_merge: bool = False) -> None:
        began, worked = time.perf_counter(), self.worked
        reports = torch.tensor(
            [each.result() for each in pending.results], dtype=torch.float64, device="cpu"
        ).amax(0)
        if self._local.size() > 1:  # Each host has all lanes, so all come to the same times.
            self._local.allreduce([reports], dist.ReduceOp.MAX).wait()
        self.waited += time.perf_counter() - began
        with self._working():
            self.outer.settle(self._parts[pending.part], replaces=is_merge, guard=guard)
        self._work, self._merged[pending.part] = pending.work + self.worked - worked, pending.began
        worst = Report(*reports.tolist())
        (self._jumped.add if worst.has_jumped else self._jumped.discard)(pending.part)
        if not is_merge:
            self.schedule.hear(Times(worst.step, worst.call + worst.link, worst.work))

    @contextmanager
    def _working(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.worked += time.perf_counter() - began
