"""job_compression=diloco on scripts that know nothing of it, beside DDP."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from wiretrain_lab import Lab, Link

from .results import Row, Target, ratio
from .rig import EXAMPLES, JOBS, Metrics, Rig

SIZE = ("--width=128", "--layers=2")
# Each learning rate is the best of three for DDP, on a seed that is not among the measured ones.
SCRIPTS = {
    "GPT": (EXAMPLES / "gpt.py", ("--lr=2e-3", "--log-interval=50", "--checkpoint-interval=10000")),
    "Trainer": (JOBS / "trainer.py", ("--lr=4e-3",)),
}
STEPS = 1000
SPEED_UPS = {100: (5, 20), 20: (20, 6)}  # For each rate: the target, and the steps over which DDP is timed.
DILOCO: dict[str, Any] = {"job_compression": "diloco"}
LONG_LINK = Link(mbit=20, delay_ms=25)


class Run(NamedTuple):
    curve: Metrics
    notes: str

    @property
    def loss(self) -> float:
        return self.curve[-1]["val_loss"]

    def seconds_to(self, loss: float) -> float:
        return next(
            (line["seconds"] for line in self.curve if line.get("val_loss", math.inf) <= loss), math.inf
        )

    def figure(self, pattern: str) -> float:
        return float(next(iter(re.findall(pattern, self.notes)), 0))


@dataclass(frozen=True)
class Script:
    rig: Rig
    path: Path
    arguments: tuple[str, ...]
    variables: dict[str, Any]

    def run(self, seed: int, steps: int, *, every: int, **variables: Any) -> Run:
        flags = (*SIZE, *self.arguments, f"--seed={seed}", f"--steps={steps}", f"--eval-interval={every}")
        job = self.rig.job(self.path, *flags, **self.variables, **variables)
        return Run(job.metrics(), " ".join(job.record().get("notes", [])))

    def step_seconds(self, steps: int) -> float:
        """Of DDP, after as many steps to warm up."""
        *_, warm, last = self.run(0, 2 * steps, every=steps).curve
        return (last["seconds"] - warm["seconds"]) / steps


def part(lab: Lab, repeats: int) -> Iterator[Row]:
    rig = Rig(lab, 2)
    for host in rig.hosts:
        folder = host.add_packages("transformers", "accelerate")
    variables: dict[str, Any] = {"node_volumes": [f"{folder}:{folder}:ro"], "job_env": {"PYTHONPATH": folder}}
    with rig.provisioned(**variables):
        for name, (path, arguments) in SCRIPTS.items():
            yield from _rows(name, Script(rig, path, arguments, variables), range(repeats))


def _rows(name: str, script: Script, seeds: range) -> Iterator[Row]:
    shaped, ddp = script.rig.hosts[0].shaped, [script.run(seed, STEPS, every=STEPS) for seed in seeds]
    for mbit, (least, timed) in SPEED_UPS.items():
        with shaped(Link(mbit=mbit)):
            times = {"DDP": [STEPS * script.step_seconds(timed)]}
            runs = [script.run(seed, STEPS, every=25, **DILOCO) for seed in seeds]
        losses = {"DDP": [run.loss for run in ddp], "DiLoCo": [run.loss for run in runs]}
        gap = 100 * (mean(losses["DiLoCo"]) / mean(losses["DDP"]) - 1)
        yield Row(f"{name}: loss after {STEPS} steps at {mbit} Mbit/s", losses, Target(gap, "%", at_most=0))
        times["DiLoCo"] = [run.seconds_to(goal.loss) for run, goal in zip(runs, ddp)]
        yield Row(
            f"{name}: to DDP's loss at {mbit} Mbit/s, s; DDP's is extrapolated",
            times,
            Target(ratio(times, "DDP", "DiLoCo"), "x", at_least=least),
            {"summaries": [run.notes for run in runs]},
        )

    with shaped(LONG_LINK):
        far = script.run(0, STEPS, every=STEPS, **DILOCO)
    share = far.figure(r"(\d+)% of the time was computing")
    yield Row(
        f"{name}: computing at 20 Mbit/s and 50 ms, %",
        {"DiLoCo": [share]},
        Target(share, "%", at_least=90),
        {"summary": far.notes},
    )
