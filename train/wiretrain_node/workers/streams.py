"""Reads the job's pipes line by line without ever blocking on one."""

from __future__ import annotations

import os
import selectors
from collections.abc import Callable, Iterable
from pathlib import Path

LONGEST_LINE = 1 << 16
PIPE_BYTES = 1 << 16
# A progress bar goes back over its text with a carriage return, and a nested one also moves up a line.
UP_A_LINE = b"\x1b[A\n"

Sink = Callable[[list[str]], None]


class Streams:
    def __init__(self, unbroken: Iterable[str] = ()) -> None:
        """A long line is never cut inside one of the `unbroken` texts, as half a secret is not masked."""
        self._unbroken = [text.encode(errors="replace") for text in unbroken]
        self._margin = max(map(len, self._unbroken), default=0)
        self._selector = selectors.DefaultSelector()
        self._partial: dict[int, bytes] = {}
        self._bars: dict[int, Callable[[str], None]] = {}

    def open(
        self, path: Path, sink: Sink, *, owner: tuple[int, int], bars: Callable[[str], None] | None = None
    ) -> None:
        """Make a named pipe for the workers. Holding both ends lets writers come and go.

        `bars` gets the newest state of a line that is being redrawn, and nothing when that line has ended.
        """
        os.mkfifo(path, 0o600)
        os.chown(path, *owner)
        descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._selector.register(descriptor, selectors.EVENT_READ, sink)
        self._partial[descriptor], self._bars[descriptor] = b"", bars or (lambda _: None)

    def pump(self, timeout: float) -> None:
        """Pipes are read in the order in which they were opened."""
        for key in sorted((key for key, _ in self._selector.select(timeout)), key=lambda key: key.fd):
            data = self._partial[key.fd] + os.read(key.fd, PIPE_BYTES)
            *lines, rest = data.replace(UP_A_LINE, b"\r").split(b"\n")
            if b"\r" in data or UP_A_LINE in data:
                ended = (text for line in lines for text in (*_overdrawn(line), _last_state(line)))
                lines, rest = [*ended, *_overdrawn(rest)], self._redraw(key.fd, rest)
            if len(rest) >= LONGEST_LINE + self._margin:
                cut = self._place_to_cut(rest)
                lines, rest = [*lines, rest[:cut].lstrip(b"\r")], rest[cut:]
            self._partial[key.fd] = rest
            if lines:
                key.data([line.decode(errors="replace") for line in lines])

    def close(self) -> None:
        self.pump(0)
        for key in list(self._selector.get_map().values()):
            self._bars[key.fd]("")
            if rest := _last_state(self._partial[key.fd]):
                key.data([rest.decode(errors="replace")])
            os.close(key.fd)
        self._selector.close()

    def _redraw(self, descriptor: int, unended: bytes) -> bytes:
        """Return what must be kept of a line that has not ended."""
        if b"\r" not in unended:
            self._bars[descriptor]("")
            return unended
        state = _last_state(unended)
        self._bars[descriptor](state.decode(errors="replace"))
        is_drawn = bool(unended.partition(b"\r")[2].strip())
        tail = unended.rpartition(b"\r")[2]  # Spaces may be the start of the next state.
        return b"\r" * is_drawn + state + (b"" if tail.strip() else b"\r" + tail)

    def _place_to_cut(self, line: bytes) -> int:
        """What follows the margin may be the start of a text whose end has not come yet."""
        cut = len(line) - self._margin
        starts = (
            (line.find(text, max(0, cut - len(text) + 1), cut + len(text) - 1), text)
            for text in self._unbroken
        )
        return max((start + len(text) for start, text in starts if start >= 0), default=cut)


def _last_state(line: bytes) -> bytes:
    """The last text that was drawn. A bar wipes itself out with spaces."""
    return next((state for state in reversed(line.split(b"\r")) if state.strip()), line.strip(b"\r"))


def _overdrawn(line: bytes) -> list[bytes]:
    """What stood on the line before a bar began, which is ordinary output."""
    first, _, later = line.partition(b"\r")
    return [first] if first.strip() and later.strip() else []
