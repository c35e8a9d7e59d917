"""job_compression=diloco on scripts that know nothing of it, beside DDP and beside no communication."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

from wiretrain_lab import Lab, Link

from .results import Row, Target, ratio
from .rig import EXAMPLES, JOBS, Metrics, Rig
from .training import reached

SIZE = ("--width=128", "--layers=2")
# Each learning rate is the best of three for DDP, on a seed that is not among the measured ones.
SCRIPTS = {
    "GPT": (EXAMPLES / "gpt.py", ("--lr=2e-3", "--log-interval=50", "--checkpoint-interval=10000")),
    "Trainer": (JOBS / "trainer.py", ("--lr=4e-3",)),
}
STEPS, MORE_STEPS, SHORT_STEPS = 600, 800, 150
SPEED_UPS = {100: (4, 20), 20: (15, 6)}  # For each rate: the target, and the steps over which DDP is timed.
DILOCO: dict[str, Any] = {"job_compression": "diloco"}
ALONE = {**DILOCO, "job_diloco_every": 10**8}
THRIFTY, THRIFTY_STEPS = {**DILOCO, "job_diloco_every": 32, "job_diloco_bits": 2}, 900
LONG_LINK = Link(mbit=20, delay_ms=25)


class Run(NamedTuple):
    curve: Metrics
    sent: int  # Bytes, by the first node into its tunnel.
    notes: str

    @property
    def loss(self) -> float:
        return self.curve[-1]["val_loss"]

    def figure(self, pattern: str) -> float:
        return float(next(iter(re.findall(pattern, self.notes)), 0))


@dataclass(frozen=True)
class Script:
    rig: Rig
    path: Path
    arguments: tuple[str, ...]
    variables: dict[str, Any]

    def run(self, seed: int, steps: int, *, every: int = 50, **variables: Any) -> Run:
        before = self._sent()
        flags = (*SIZE, *self.arguments, f"--seed={seed}", f"--steps={steps}", f"--eval-interval={every}")
        job = self.rig.job(self.path, *flags, **self.variables, **variables)
        return Run(job.metrics(), self._sent() - before, " ".join(job.record().get("notes", [])))

    def step_seconds(self, steps: int) -> float:
        """Of DDP, after as many steps to warm up."""
        *_, warm, last = self.run(0, 2 * steps, every=steps).curve
        return (last["seconds"] - warm["seconds"]) / steps

    def _sent(self) -> int:
        return int(
            self.rig.hosts[0].run("docker exec wiretrain cat /sys/class/net/wg0/statistics/tx_bytes").stdout
        )


def part(lab: Lab, repeats: int) -> Iterator[Row]:
    rig = Rig(lab, 2)
    for host in rig.hosts:
        folder = host.add_packages("transformers", "accelerate")
    variables: dict[str, Any] = {"node_volumes": [f"{folder}:{folder}:ro"], "job_env": {"PYTHONPATH": folder}}
    with rig.provisioned(**variables):
        for name, (path, arguments) in SCRIPTS.items():
            yield from _rows(name, Script(rig, path, arguments, variables), range(repeats))


def _rows(name: str, script: Script, seeds: range) -> Iterator[Row]:
    runs: defaultdict[str, list[Run]] = defaultdict(list)
    shaped = script.rig.hosts[0].shaped
    for seed in seeds:
        runs["DDP"].append(script.run(seed, STEPS))
        runs["No communication"].append(script.run(seed, STEPS, **ALONE))
        with shaped(Link(mbit=100)):
            runs["DiLoCo"].append(script.run(seed, STEPS, **DILOCO))
    ddp, losses = runs["DDP"], {method: [run.loss for run in each] for method, each in runs.items()}
    gap = 100 * (mean(losses["DiLoCo"]) / mean(losses["DDP"]) - 1)
    yield Row(f"{name}: validation loss after {STEPS} steps", losses, Target(gap, "%", at_most=1))

    for mbit, (least, timed) in SPEED_UPS.items():
        with shaped(Link(mbit=mbit)):
            times = {"DDP": [STEPS * script.step_seconds(timed)]}
            longer = [script.run(seed, MORE_STEPS, every=25, **DILOCO) for seed in seeds]
        times["DiLoCo"] = [reached(run.curve, goal.loss) for run, goal in zip(longer, ddp)]
        yield Row(
            f"{name}: to DDP's loss at {mbit} Mbit/s, s; DDP's is extrapolated",
            times,
            Target(ratio(times, "DDP", "DiLoCo"), "x", at_least=least),
            {"summaries": [run.notes for run in longer], "losses": [run.loss for run in longer]},
        )

    with shaped(LONG_LINK):
        far = [script.run(seed, SHORT_STEPS, every=SHORT_STEPS, **DILOCO) for seed in seeds]
    shares = {"DiLoCo": [run.figure(r"(\d+)% of the time was computing") for run in far]}
    yield Row(
        f"{name}: computing at 20 Mbit/s and 50 ms, %",
        shares,
        Target(median(shares["DiLoCo"]), "%", at_least=90),
        {"summaries": [run.notes for run in far]},
    )
    own = [run.figure(r"(\d+)% went to the script's own collectives") for run in far]
    yield Row(f"{name}: there, in the script's own collectives, %", {"DiLoCo": own})

    thrifty = [script.run(seed, THRIFTY_STEPS, every=THRIFTY_STEPS, **THRIFTY) for seed in seeds]
    sent = {
        "DDP": [run.sent / 1e6 for run in ddp],
        "DiLoCo": [
            run.sent / 1e6 if run.loss <= goal.loss else float("inf") for run, goal in zip(thrifty, ddp)
        ],
    }
    yield Row(
        f"{name}: MB that a host sends to reach DDP's loss",
        sent,
        Target(ratio(sent, "DDP", "DiLoCo"), "x", at_least=200),
        {"losses": [run.loss for run in thrifty]},
    )
