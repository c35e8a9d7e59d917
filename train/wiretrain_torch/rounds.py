"""DiLoCo (Douillard et al., 2023) among a fixed set of hosts. The helper and job_compression both use this.

Only local rank 0 takes the outer step. It broadcasts the result to the host's other workers.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from statistics import median
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .exchange import Exchange, Hosts, Mean
from .outer import Delta, Method, Outer
from .schedule import Report, Schedule
from .weights import Weights

Guard = Callable[[], AbstractContextManager[object]]
# A delta this many times the usual size does not come from training: the script has loaded other weights.
JUMP = 10


class PendingExchange(NamedTuple):
    part: int
    began: int
    due: int  # The step at which its result is applied.
    is_last: bool  # The hosts are to end up with the same weights.
    sent: list[Delta]
    mean: Future[Mean] | None  # On local rank 0.
    work: float


class Rounds:
    def __init__(
        self,
        weights: Weights,
        hosts: Hosts,
        method: Method,
        schedule: Schedule,
        parts: list[list[slice]],
        *,
        state_device: torch.device,
        replicate: bool,
    ) -> None:
        """With `replicate` every worker holds the outer state, and not only local rank 0."""
        self.steps, self.schedule = 0, schedule
        self.waited = self.worked = 0.0  # Seconds, in all.
        self._weights, self._hosts, self._method, self._parts = weights, hosts, method, parts
        self._exchange = Exchange(hosts) if dist.get_rank() == hosts.first_rank else None
        self._replicate = replicate
        self.outer = Outer(weights, method, state_device) if replicate or self._exchange else None
        self._pending: deque[PendingExchange] = deque()
        self._merged = [0] * len(parts)  # The step up to which each part holds all hosts' work.
        self._usual: dict[int, float] = {}  # The size of each part's move.
        self._step_times: deque[float] = deque(maxlen=50)
        self._left_at: float | None = None
        self._link = self._work = 0.0

    @property
    def behind(self) -> int:
        """The weights hold all of the other hosts' steps but so many."""
        return self.steps - min(self._merged)

    def rebase(self) -> None:
        if self.outer:
            self.outer.rebase()

    def skip(self) -> None:
        """Count a step after which the hosts' weights are still the same."""
        self.steps += 1
        self._merged = [self.steps] * len(self._parts)

    def resume(self, steps: int) -> None:
        self.steps = steps
        self.schedule.resume(steps)

    @torch.no_grad()
    def step(self, guard: Guard = nullcontext) -> None:
        """Weights change only under `guard`."""
        self.steps += 1
        turns = self.schedule.advance()
        if turns or self._is_one_due():
            self._await_device()  # Or the end of the script's own step would count as our work.
        if self._left_at is not None:
            self._step_times.append(time.perf_counter() - self._left_at)
        while self._is_one_due() or any(pending.part in turns for pending in self._pending):
            self._apply_oldest(guard)
        for part in turns:
            self._begin(part, is_last=False)
        while self._is_one_due():
            self._apply_oldest(guard)
        self._left_at = time.perf_counter()

    @torch.no_grad()
    def complete(self, guard: Guard = nullcontext) -> None:
        while self._pending:
            self._apply_oldest(guard)

    @torch.no_grad()
    def merge(self, guard: Guard = nullcontext) -> None:
        """Give every rank the hosts' mean."""
        self.complete(guard)
        for part in range(len(self._parts)):
            self._begin(part, is_last=True)
            self._apply_oldest(guard)

    def _is_one_due(self) -> bool:
        return bool(self._pending) and self._pending[0].due <= self.steps

    def _begin(self, part: int, *, is_last: bool) -> None:
        sent, mean, worked = [], None, self.worked
        if self._exchange and self.outer:
            with self._working():
                spans = self._parts[part]
                sent = [self.outer.send(span, 8 if is_last else self._method.bits) for span in spans]
                jumped = self._has_jumped(part, sum(each.squares for each in sent) ** 0.5)
                report = Report(median(self._step_times or [0.0]), self._link, self._work, jumped)
                chunks = {span.start: each.quantised for span, each in zip(spans, sent)}
                mean = self._exchange.begin(chunks, report)
        due, work = self.steps + self.schedule.overlap, self.worked - worked
        self._pending.append(PendingExchange(part, self.steps, due, is_last, sent, mean, work))

    def _has_jumped(self, part: int, size: float) -> bool:
        usual = self._usual.get(part) or size
        self._usual[part] = min(size, 2 * usual)  # So a lasting change is accepted in a few rounds.
        return size > JUMP * usual

    def _apply_oldest(self, guard: Guard) -> None:
        pending, began, worked = self._pending.popleft(), time.perf_counter(), self.worked
        mean = pending.mean.result() if pending.mean else None
        blank = [[0.0] * len(Report._fields)] * len(self._hosts.shares)
        rows = self._share(torch.tensor(mean.reports if mean else blank)).tolist()
        reports = [Report(*row) for row in rows]
        self.waited += time.perf_counter() - began
        jumped = any(report.jumped for report in reports)
        plain = pending.is_last or jumped or pending.began <= self._method.warmup
        with self._working():
            for index, span in enumerate(self._parts[pending.part]):
                values = None
                if mean and self.outer:
                    sent = None if pending.is_last else pending.sent[index]
                    with guard():
                        if jumped:
                            self.outer.velocity[span] = 0
                        values = self.outer.apply(span, mean.chunks[index], sent, plain=plain)
                        self.outer.write(span, values)
                self._broadcast(span, values, guard)
        self._link, self._work = mean.seconds if mean else 0, pending.work + self.worked - worked
        self._merged[pending.part] = pending.began
        self.schedule.hear(reports)

    def _broadcast(self, span: slice, values: Tensor | None, guard: Guard) -> None:
        if dist.get_world_size(self._hosts.own) == 1:
            return
        state = [self.outer.shared[span], self.outer.velocity[span]] if self.outer and self._replicate else []
        rows = [self._weights.read(span) if values is None else values, *state]
        weights, *received = self._share(torch.stack([row.to(self._weights.device) for row in rows]))
        if values is None:
            with guard():
                self._weights.write(span, weights)
                for own, row in zip(state, received):
                    own.copy_(row)

    def _share(self, tensor: Tensor) -> Tensor:
        """Return local rank 0's tensor."""
        if dist.get_world_size(self._hosts.own) > 1:
            tensor = tensor.to(self._weights.device)
            dist.broadcast(tensor, self._hosts.first_rank, group=self._hosts.own)
        return tensor

    @contextmanager
    def _working(self) -> Iterator[None]:
        began = time.perf_counter()
        with torch.autocast(self._weights.device.type, enabled=False):  # The script's may be on.
            yield
        self._await_device()
        self.worked += time.perf_counter() - began

    def _await_device(self) -> None:
        if self._weights.device.type == "cuda":
            torch.cuda.current_stream(self._weights.device).synchronize()
