"""DiLoCo (Douillard et al., 2023) among a fixed set of hosts. The helper and job_compression both use this.

Only a host's speaker, its first worker, takes the outer step. It hands the result to the host's others.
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
from .outer import Method, Outer, Sent
from .schedule import Note, Schedule
from .weights import Weights

Guard = Callable[[], AbstractContextManager[object]]
# A move that is so many times the usual one was not trained: the script has loaded other weights.
JUMP = 10


class Flight(NamedTuple):
    part: int
    began: int
    lands: int
    is_last: bool  # The hosts are to end up with the same weights.
    sent: list[Sent]
    mean: Future[Mean] | None  # On the speaker.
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
        """With `replicate` every worker holds the outer state, and not only the speaker."""
        self.steps, self.schedule = 0, schedule
        self.waited = self.worked = 0.0  # Seconds, in all.
        self._weights, self._hosts, self._method, self._parts = weights, hosts, method, parts
        self._exchange = Exchange(hosts) if dist.get_rank() == hosts.speaker else None
        self._replicate = replicate
        self.outer = Outer(weights, method, state_device) if replicate or self._exchange else None
        self._flights: deque[Flight] = deque()
        self._landed = [0] * len(parts)  # The step up to which each part holds all hosts' work.
        self._usual: dict[int, float] = {}  # The size of each part's move.
        self._step_times: deque[float] = deque(maxlen=50)
        self._left_at: float | None = None
        self._link = self._work = 0.0

    @property
    def behind(self) -> int:
        """The weights hold all of the other hosts' steps but so many."""
        return self.steps - min(self._landed)

    def rebase(self) -> None:
        if self.outer:
            self.outer.rebase()

    def skip(self) -> None:
        """Count a step after which the hosts' weights are still the same."""
        self.steps += 1
        self._landed = [self.steps] * len(self._parts)

    def resume(self, steps: int) -> None:
        self.steps = steps
        self.schedule.resume(steps)

    @torch.no_grad()
    def step(self, guard: Guard = nullcontext) -> None:
        """Weights change only under `guard`."""
        self.steps += 1
        due = self.schedule.advance()
        if due or self._is_landing_due():
            self._await_device()  # Or the end of the script's own step would count as our work.
        if self._left_at is not None:
            self._step_times.append(time.perf_counter() - self._left_at)
        while self._is_landing_due() or any(flight.part in due for flight in self._flights):
            self._land(guard)
        for part in due:
            self._begin(part, is_last=False)
        while self._is_landing_due():
            self._land(guard)
        self._left_at = time.perf_counter()

    @torch.no_grad()
    def complete(self, guard: Guard = nullcontext) -> None:
        while self._flights:
            self._land(guard)

    @torch.no_grad()
    def merge(self, guard: Guard = nullcontext) -> None:
        """Give every rank the hosts' mean."""
        self.complete(guard)
        for part in range(len(self._parts)):
            self._begin(part, is_last=True)
            self._land(guard)

    def _is_landing_due(self) -> bool:
        return bool(self._flights) and self._flights[0].lands <= self.steps

    def _begin(self, part: int, *, is_last: bool) -> None:
        sent, mean, worked = [], None, self.worked
        if self._exchange and self.outer:
            with self._working():
                spans = self._parts[part]
                sent = [self.outer.send(span, 8 if is_last else self._method.bits) for span in spans]
                jumped = self._has_jumped(part, sum(each.squares for each in sent) ** 0.5)
                note = Note(median(self._step_times or [0.0]), self._link, self._work, jumped)
                mean = self._exchange.begin({span.start: each.codes for span, each in zip(spans, sent)}, note)
        lands = self.steps + self.schedule.overlap
        self._flights.append(Flight(part, self.steps, lands, is_last, sent, mean, self.worked - worked))

    def _has_jumped(self, part: int, size: float) -> bool:
        usual = self._usual.get(part) or size
        self._usual[part] = min(size, 2 * usual)  # So a lasting change is accepted in a few rounds.
        return size > JUMP * usual

    def _land(self, guard: Guard) -> None:
        flight, began, worked = self._flights.popleft(), time.perf_counter(), self.worked
        mean = flight.mean.result() if flight.mean else None
        blank = [[0.0] * len(Note._fields)] * len(self._hosts.shares)
        notes = [Note(*each) for each in self._share(torch.tensor(mean.notes if mean else blank)).tolist()]
        self.waited += time.perf_counter() - began
        jumped = any(note.jumped for note in notes)
        plain = flight.is_last or jumped or flight.began <= self._method.warmup
        with self._working():
            for index, span in enumerate(self._parts[flight.part]):
                values = None
                if mean and self.outer:
                    sent = None if flight.is_last else flight.sent[index]
                    with guard():
                        if jumped:
                            self.outer.velocity[span] = 0
                        values = self.outer.land(span, mean.chunks[index], sent, plain=plain)
                        self.outer.write(span, values)
                self._hand_round(span, values, guard)
        self._link, self._work = mean.seconds if mean else 0, flight.work + self.worked - worked
        self._landed[flight.part] = flight.began
        self.schedule.hear(notes)

    def _hand_round(self, span: slice, values: Tensor | None, guard: Guard) -> None:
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
        """The speaker's."""
        if dist.get_world_size(self._hosts.own) > 1:
            tensor = tensor.to(self._weights.device)
            dist.broadcast(tensor, self._hosts.speaker, group=self._hosts.own)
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
