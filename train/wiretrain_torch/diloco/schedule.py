"""When each part of the model is exchanged. Pure, so that all hosts come to the same decisions."""

from __future__ import annotations

import math
from collections import deque
from statistics import median
from typing import NamedTuple

from .layout import PARTS

MARGIN = 1.2  # An exchange may take so much longer than usual before training waits for it.
# The share of the time that quantising and the outer step may take. A smaller one needs longer intervals,
# which cost more in further steps than they save.
WORK_SHARE = 0.07
SLACK = 0.75  # The interval shrinks only if it would fall below this share, so that it does not flutter.
SHORTEST, LONGEST = 8, 256  # Of an automatic interval. Beyond that, waiting for the link costs less.
KEPT_ROUNDS = 3


class Times(NamedTuple):
    """In seconds, on the slowest host."""

    step: float
    link: float  # That an exchange has taken.
    work: float  # For which it has kept the host from training, apart from waiting.


class Schedule:
    """Parts take turns, evenly spread, and each is exchanged once in `every` steps."""

    def __init__(self, parts: int, every: int | None, overlap: int | None = None) -> None:
        """Without `every`, the measured times decide it."""
        self.parts, self.every, self._overlap = parts, every or SHORTEST, overlap
        self.is_automatic = every is None
        self.measured: Times | None = None  # For the whole model, when `every` was last chosen.
        self._times: deque[Times] = deque(maxlen=KEPT_ROUNDS * parts)
        self._steps = self._heard = self._credit = self._next = 0

    @property
    def overlap(self) -> int:
        """The steps that the exchange of one part may take."""
        return math.ceil(self.every / PARTS) if self._overlap is None else self._overlap

    def resume(self, steps: int) -> None:
        turns, self._credit = divmod(steps * self.parts, self.every)
        self._steps, self._next = steps, turns % self.parts

    def advance(self) -> list[int]:
        """Count a step, and return the parts whose turn has come."""
        turns, self._credit = divmod(self._credit + self.parts, self.every)
        first, self._next = self._next, (self._next + turns) % self.parts
        self._steps += 1
        return [(first + turn) % self.parts for turn in range(turns)]

    def hear(self, times: Times) -> None:
        """Of each part in turn. The first round does not count, as a GPU loads its kernels then."""
        self._heard += 1
        if self.is_automatic and self._heard > self.parts + 1:
            self._times.append(times)
            if (self._heard - 1) % self.parts == 0:
                self._choose()

    def _choose(self) -> None:
        steps, links, works = zip(*self._times)
        by_part = [median(links[part :: self.parts]) for part in range(self.parts)]
        usual = Times(median(steps), sum(by_part), self.parts * median(works))
        needed = math.ceil(max(MARGIN * PARTS * max(by_part), usual.work / WORK_SHARE) / usual.step)
        # By steps, so that a job which ends soon has had its exchanges, and one slow round does little harm.
        chosen = max(SHORTEST, min(needed, LONGEST, 2 * self.every, self._steps // 2))
        if not SLACK * self.every <= chosen <= self.every or self.measured is None:
            self._credit = self._credit * chosen // self.every
            self.every, self.measured = chosen, usual
