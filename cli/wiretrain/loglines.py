"""One line of a node's log."""

from __future__ import annotations

import zlib
from typing import NamedTuple

import click

COLOURS = ("cyan", "magenta", "green", "blue", "yellow")


class Line(NamedTuple):
    time: str
    host: str
    source: str  # rank3, setup, sync or torchrun.
    text: str

    def plain(self) -> str:
        return f"[{self.host} {self.source}] {self.text}"

    def styled(self) -> str:
        colour = COLOURS[zlib.crc32(self.host.encode()) % len(COLOURS)]
        return f"{click.style(f'[{self.host} {self.source}]', fg=colour)} {self.text}"


def parse(host: str, text: str) -> list[Line]:
    fields = ([*line.split(" ", 2), "", ""] for line in text.removesuffix("\n").split("\n"))
    return [Line(time, host, source, words) for time, source, words, *_ in fields]
