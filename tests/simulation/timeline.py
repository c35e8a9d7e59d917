"""Simulated time."""

import heapq
from itertools import count


class Timeline:
    def __init__(self, trace=None):
        self.now, self._trace = 0.0, trace
        self._due, self._order = [], count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action, arguments))

    def advance(self):
        self.now, _, action, arguments = heapq.heappop(self._due)
        action(*arguments)

    def note(self, who, what):
        if self._trace:
            self._trace(f"{self.now:7.2f} {who}: {what}")
