"""Runs the benchmarks on a lab of their own, prints the medians and writes every run as JSON."""

from __future__ import annotations

import json
import math
import os
import platform
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from wiretrain_lab import Lab

from . import (
    diloco,
    islands,
    loss,
    nccl,
    overhead,
    pods,
    push,
    queueing,
    recovery,
    saves,
    sickness,
    sizes,
    training,
    tunnel,
    verbs,
)
from .results import Row

# In the order in which they run. Those that enlarge the lab come last.
PARTS: dict[str, Callable[[Lab, int], Iterator[Row]]] = {
    "loss": loss.part,
    "loss-wider": loss.wider,
    "tunnel": tunnel.fast,
    "shaped": tunnel.shaped,
    "nccl": nccl.part,
    "compression": training.compression,
    "diloco": diloco.part,
    "watch": sickness.watch,
    "plan": overhead.plan,
    "start": overhead.start,
    "push": push.part,
    "saves": saves.part,
    "idle": overhead.idle,
    "recovery": recovery.part,
    "effective": sickness.effective,
    "queue": queueing.part,
    "islands": islands.part,
    "islands-killed": islands.killed,
    "pods": pods.part,
    "files": sizes.files,
    "log": sizes.log,
    "fleet": sizes.fleet,
    "provision": overhead.provision,
    "growth": overhead.growth,
    "verbs": verbs.part,
}


def shown(runs: list[float]) -> str:
    return "never" if (middle := median(runs)) == math.inf else f"{middle:.4g}"


def table(name: str, rows: Sequence[Row]) -> Table:
    contenders = list(dict.fromkeys(contender for row in rows for contender in row.runs))
    result = Table(name, *contenders, "Target")
    for row in rows:
        medians = (shown(row.runs[each]) if each in row.runs else "" for each in contenders)
        result.add_row(row.measure, *medians, str(row.target or ""))
    return result


@click.command(help=f"Run the benchmarks, or only some of: {', '.join(PARTS)}.")
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)), metavar="[PART]...")
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
@click.option("--output", type=click.Path(path_type=Path), default="results/bench.json", show_default=True)
def main(parts: tuple[str, ...], repeats: int, output: Path) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    machine = {
        "cores": os.cpu_count(),
        "architecture": platform.machine(),
        "kernel_wireguard": Path("/sys/module/wireguard").exists(),
    }
    document: dict[str, Any] = {"machine": machine, "parts": {}}
    with tempfile.TemporaryDirectory(prefix="wiretrain-bench-") as folder:
        lab = Lab(folder)
        try:
            for name in (name for name in PARTS if name in parts or not parts):
                rows = list(PARTS[name](lab, repeats))
                Console().print(table(name, rows))
                document["parts"][name] = [row.document() for row in rows]
                if name == "recovery":
                    document["recovery_seconds"] = {
                        row["measure"]: row["runs"] for row in document["parts"][name]
                    }
                output.write_text(json.dumps(document, indent=2) + "\n")  # A later part may fail.
        finally:
            lab.down()


if __name__ == "__main__":
    main()
