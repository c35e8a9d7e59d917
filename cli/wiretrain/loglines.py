"""One line of a node's log."""

from __future__ import annotations

import re
import zlib
from collections.abc import Collection
from typing import NamedTuple

import click

COLOURS = ("cyan", "magenta", "green", "blue", "yellow")


class Line(NamedTuple):
    time: str
    host: str
    source: str  # rank3, rank0-7, setup, sync or torchrun.
    text: str

    def is_of(self, ranks: Collection[int]) -> bool:
        found = re.fullmatch(r"rank(\d+)(?:-(\d+))?", self.source)
        return found is not None and any(int(found[1]) <= rank <= int(found[2] or found[1]) for rank in ranks)

    def plain(self) -> str:
        return f"[{self.host} {self.source}] {self.text}"

    def styled(self) -> str:
        colour = COLOURS[zlib.crc32(self.host.encode()) % len(COLOURS)]
        return f"{click.style(f'[{self.host} {self.source}]', fg=colour)} {self.text}"


def parse(host: str, text: str) -> list[Line]:
    fields = ([*line.split(" ", 2), "", ""] for line in text.removesuffix("\n").split("\n"))
    return [Line(time, host, source, words) for time, source, words, *_ in fields]
