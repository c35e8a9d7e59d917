"""The two ways in which `wiretrain logs` merges the nodes' logs."""

from __future__ import annotations

import heapq
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from typing import IO, Self

from rich.text import Text

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.published import Notice

from .loglines import Line, parse
from .progress import Quiet


class LiveLog(Quiet):
    """Prints lines as they arrive."""

    def __init__(self, ranks: Collection[int]) -> None:
        super().__init__()
        self._ranks = ranks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def on_message(self, message: Notice) -> None:
        super().on_message(message)
        if message["kind"] == "note":
            self.errors.print(Text(message["text"], "dim"))
        elif message["kind"] == "log":
            self._take(message["host"], message["text"])

    def _take(self, host: str, text: str) -> None:
        self._print(parse(host, text))

    def _print(self, lines: Iterable[Line]) -> None:
        show = Line.styled if sys.stdout.isatty() else Line.plain
        sys.stdout.writelines(
            f"{show(line)}\n" for line in lines if not self._ranks or line.is_of(self._ranks)
        )
        sys.stdout.flush()


class MergedLog(LiveLog):
    """Prints all lines at the end, in order of time. They wait on disk, as logs can outgrow memory."""

    def __init__(self, ranks: Collection[int]) -> None:
        super().__init__(ranks)
        self._files = ExitStack()
        self._spools: dict[str, IO[str]] = {}

    def __exit__(self, *_: object) -> None:
        with self._files:
            self._print(heapq.merge(*map(self._replay, self._spools), key=lambda line: line.time))

    def _take(self, host: str, text: str) -> None:
        if host not in self._spools:
            self._spools[host] = self._files.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8"))  # noqa: SIM115
        self._spools[host].write(text)

    def _replay(self, host: str) -> Iterator[Line]:
        self._spools[host].seek(0)
        for text in self._spools[host]:
            yield from parse(host, text)
