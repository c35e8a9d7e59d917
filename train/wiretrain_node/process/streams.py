"""Reads the job's pipes line by line without ever blocking on one."""

from __future__ import annotations

import os
import re
import selectors
from collections.abc import Callable, Iterable
from pathlib import Path

LONGEST_LINE = 1 << 16
PIPE_BYTES = 1 << 16
LINE_END = re.compile(rb"\r\n|[\r\n]")  # Progress bars end their lines with a bare carriage return.

Sink = Callable[[list[str]], None]


class Streams:
    def __init__(self, unbroken: Iterable[str] = ()) -> None:
        """A long line is never cut inside one of the `unbroken` texts, as half a secret is not masked."""
        self._unbroken = [text.encode(errors="replace") for text in unbroken]
        self._margin = max(map(len, self._unbroken), default=0)
        self._selector = selectors.DefaultSelector()
        self._partial: dict[int, bytes] = {}

    def open(self, path: Path, sink: Sink, *, owner: tuple[int, int]) -> None:
        """Make a named pipe for the workers. Holding both ends lets writers come and go."""
        os.mkfifo(path, 0o600)
        os.chown(path, *owner)
        descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._selector.register(descriptor, selectors.EVENT_READ, sink)
        self._partial[descriptor] = b""

    def pump(self, timeout: float) -> None:
        """Pipes are read in the order in which they were opened."""
        for key in sorted((key for key, _ in self._selector.select(timeout)), key=lambda key: key.fd):
            *lines, rest = LINE_END.split(self._partial[key.fd] + os.read(key.fd, PIPE_BYTES))
            if len(rest) >= LONGEST_LINE + self._margin:
                cut = self._place_to_cut(rest)
                lines, rest = [*lines, rest[:cut]], rest[cut:]
            self._partial[key.fd] = rest
            if lines:
                key.data([line.decode(errors="replace") for line in lines])

    def close(self) -> None:
        self.pump(0)
        for key in list(self._selector.get_map().values()):
            if rest := self._partial[key.fd]:
                key.data([rest.decode(errors="replace")])
            os.close(key.fd)
        self._selector.close()

    def _place_to_cut(self, line: bytes) -> int:
        """What follows the margin may be the start of a text whose end has not come yet."""
        cut = len(line) - self._margin
        starts = (
            (line.find(text, max(0, cut - len(text) + 1), cut + len(text) - 1), text)
            for text in self._unbroken
        )
        return max((start + len(text) for start, text in starts if start >= 0), default=cut)
