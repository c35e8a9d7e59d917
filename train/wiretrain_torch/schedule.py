"""When each part of the model is exchanged. Pure, so that all hosts come to the same decisions."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

MARGIN = 1.2  # An exchange may take so much longer than usual before training waits for it.
# The share of the time that quantising and the outer step may take. A smaller one needs longer intervals,
# which cost more in further steps than they save.
WORK_SHARE = 0.07
SLACK = 0.75  # The interval shrinks only if it would fall below this share, so that it does not flutter.


class Report(NamedTuple):
    """What a host adds to each exchange. A time is 0 until it has been measured."""

    step: float  # Seconds that a step takes.
    link: float  # Seconds that its last exchange of a part took.
    work: float  # Seconds for which that part kept it from training, apart from waiting.
    jumped: float  # 1 if its weights have moved much further than usual.


class Schedule:
    """Parts take turns, evenly spread, and each is exchanged once in `every` steps."""

    def __init__(self, parts: int, every: int | None, overlap: int | None = None) -> None:
        """Without `every`, the hosts' reports decide it."""
        self.parts, self.every, self._overlap = parts, every or parts, overlap
        self.is_automatic = every is None
        self.measured: Report | None = None  # What `every` was chosen from.
        self._reports: deque[Report] = deque(maxlen=parts + 1)
        self._heard = self._credit = self._next = 0

    @property
    def overlap(self) -> int:
        """The steps that the exchange of one part may take."""
        return math.ceil(self.every / self.parts) if self._overlap is None else self._overlap

    def resume(self, steps: int) -> None:
        turns, self._credit = divmod(steps * self.parts, self.every)
        self._next = turns % self.parts

    def advance(self) -> list[int]:
        """Count a step, and return the parts whose turn has come."""
        turns, self._credit = divmod(self._credit + self.parts, self.every)
        first, self._next = self._next, (self._next + turns) % self.parts
        return [(first + turn) % self.parts for turn in range(turns)]

    def hear(self, reports: Sequence[Report]) -> None:
        steps, links, works, _ = zip(*reports)
        if not (self.is_automatic and all(steps + links)):
            return
        # The slowest host sets the pace. The shortest exchange is the link's time, as that host came last
        # and waited for no other.
        self._reports.append(Report(max(steps), min(links), max(works), 0))
        self._heard += 1
        if self._heard == 1 or self._heard % self.parts == 0:
            usual = Report(*map(median, zip(*self._reports)))
            needed = math.ceil(self.parts * max(MARGIN * usual.link, usual.work / WORK_SHARE) / usual.step)
            if not SLACK * self.every <= needed <= self.every or self.measured is None:
                self._credit = self._credit * needed // self.every
                self.every, self.measured = needed, usual
