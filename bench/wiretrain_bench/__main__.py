"""Runs the benchmarks on a lab of their own, prints the medians and writes every run as JSON."""

from __future__ import annotations

import json
import math
import tempfile
from pathlib import Path
from statistics import median

import click
from rich.console import Console
from rich.table import Table

from wiretrain_lab import Lab

from . import recovery


def shown(runs: list[float | None]) -> str:
    middle = median(math.inf if seconds is None else seconds for seconds in runs)
    return f"over {recovery.PATIENCE_SECONDS}" if middle == math.inf else f"{middle:.1f}"


@click.command()
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
@click.option("--output", type=click.Path(path_type=Path), default="results/bench.json", show_default=True)
def main(repeats: int, output: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="wiretrain-bench-") as folder:
        lab = Lab(folder)
        try:
            lab.up(hosts=3)
            seconds = recovery.run(lab, repeats=repeats)
        finally:
            lab.down()
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps({"recovery_seconds": seconds}, indent=2) + "\n")
    table = Table("Seconds to the next step after", *next(iter(seconds.values())))
    for what, runs in seconds.items():
        table.add_row(what, *map(shown, runs.values()))
    Console().print(table)


main()
