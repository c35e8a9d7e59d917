"""The loss of DiLoCo's engine beside DDP's, at equal tokens. It needs no lab."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from wiretrain_lab import Lab

from .results import Row, Target
from .rig import EXAMPLES


class Case(NamedTuple):
    task: str
    hosts: int
    every: int
    at_most: float | None = None  # More loss than DDP's, in percent.
    bits: int = 8

    def __str__(self) -> str:
        return f"{self.task}, {self.hosts} hosts, every {self.every} steps, {self.bits} bits"


# Each rate is the best of three or four for DDP, on a seed that is not among the measured ones.
TASKS = {
    "Pretraining": ("pretraining", "--lr=3e-3"),
    "Fine-tuning": ("fine-tuning", "--lr=4e-3"),
    "LoRA": ("lora", "--lr=1e-2"),
    "ResNet": ("resnet", "--lr=2e-2"),
    "ResNet with SGD": ("resnet", "--lr=0.25", "--optimizer=sgd"),
    "Pretraining with Muon": ("pretraining", "--lr=6e-3", "--optimizer=muon"),
    # The GPT example's rate for this size and batch.
    "Pretraining of 3.2M parameters": ("pretraining", "--lr=7e-4", "--width=256", "--layers=4", "--batch=16"),
}
MAIN = (
    *(Case(task, hosts, 32, 0) for task in ("Pretraining", "Fine-tuning") for hosts in (2, 4)),
    *(Case(task, 4, every, 1) for task in ("LoRA", "ResNet") for every in (8, 32)),
)
WIDER = (
    Case("Pretraining of 3.2M parameters", 4, 32, 0),
    Case("Pretraining", 8, 32),
    Case("Pretraining", 4, 128),
    *(Case("Pretraining", 4, 32, bits=bits) for bits in (4, 2)),
    Case("Pretraining with Muon", 4, 32),
    *(Case("ResNet with SGD", 4, every) for every in (8, 32)),
)


def part(lab: Lab, repeats: int) -> Iterator[Row]:
    return _rows(MAIN, range(repeats), lab.folder)


def wider(lab: Lab, _: int) -> Iterator[Row]:
    return _rows(WIDER, [0], lab.folder)


def _rows(cases: Sequence[Case], seeds: Sequence[int], folder: Path) -> Iterator[Row]:
    def losses(task: str, *flags: str) -> Iterator[float]:
        return pool.map(partial(_train, task, flags, folder), seeds)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        ddp = {"Pretraining": list(losses("Pretraining"))}  # The others fine-tune its weights.
        begun = {task: losses(task) for task in dict.fromkeys(case.task for case in cases) if task not in ddp}
        own = [losses(c.task, f"--hosts={c.hosts}", f"--every={c.every}", f"--bits={c.bits}") for c in cases]
        ddp |= {task: list(each) for task, each in begun.items()}
        for case, each in zip(cases, own):
            runs = {"DDP": ddp[case.task], "DiLoCo": list(each)}
            gap = 100 * (mean(runs["DiLoCo"]) / mean(runs["DDP"]) - 1)
            yield Row(
                str(case), runs, None if case.at_most is None else Target(gap, "%", at_most=case.at_most)
            )


def _train(task: str, flags: Sequence[str], folder: Path, seed: int) -> float:
    has_base = task in ("Fine-tuning", "LoRA") or (task == "Pretraining" and not flags)
    base = [f"--base={folder}/base-{seed}.pt"] * has_base
    command = [sys.executable, "-m", f"{__package__}.replicas", *TASKS[task], *flags, *base, f"--seed={seed}"]
    paths = os.pathsep.join(map(str, (Path(__file__).parents[1], EXAMPLES)))
    return float(subprocess.check_output(command, env={**os.environ, "PYTHONPATH": paths}))
