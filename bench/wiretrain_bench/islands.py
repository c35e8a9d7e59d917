"""job_islands on hosts of unequal speed and under kills, beside one world of DDP and beside torchft."""

from __future__ import annotations

import math
import re
import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import mean, median
from typing import Any, NamedTuple

from wiretrain_lab import Lab

from .faults import signal_workers
from .results import Row, Target
from .rig import EXAMPLES, JOBS, STATE, Metrics, Rig, parse_metrics

# With the 20 ms or so that a step computes, these give speeds of 4:2:1.
UNEQUAL, EQUAL = (0.04, 0.1, 0.22), (0.08,) * 3
UNEQUAL_STEPS, EQUAL_STEPS = 1000, 1400
KILLS_AT = (5, 65, 125)
SEPARATE = {"WIRETRAIN_SEPARATE_WORLDS": "1"}
METHODS: dict[str, dict[str, Any]] = {
    "islands": {"job_script": "paced_gpt.py", "job_islands": True},
    "each alone": {"job_command": "python3 -m torch.distributed.run --standalone paced_gpt.py"},
    "DDP": {
        "job_script": "paced_gpt.py",
        "job_max_restarts": 3,
        "job_checkpoint_dir": "/job/output/checkpoint",
    },
    "torchft": {"job_command": "sh torchft.sh"},
}


class Run(NamedTuple):
    hosts: list[Metrics]
    last_log: str  # Of the last host.

    @property
    def steps(self) -> int:
        return sum(map(len, self.hosts))

    @property
    def loss(self) -> float:
        return max(self.hosts, key=lambda lines: lines[-1]["step"])[-1]["val_loss"]

    def speed(self, count: int) -> float:
        """Of the first hosts together. A step that a restart repeats counts once."""
        return sum(
            (lines[-1]["step"] - lines[0]["step"]) / (lines[-1]["at"] - lines[0]["at"])
            for lines in self.hosts[:count]
        )

    def seconds_to(self, loss: float) -> float:
        lines = self.hosts[0]
        return next(
            (each["at"] - lines[0]["at"] for each in lines if each.get("val_loss", 9) <= loss), math.inf
        )


@dataclass(frozen=True)
class Trial:
    rig: Rig
    packages: str

    def run(
        self, method: str, seed: int, steps: int, paces: Sequence[float], kills: Sequence[int] = ()
    ) -> Run:
        name, hosts, variables = uuid.uuid4().hex[:8], self.rig.hosts, METHODS[method]
        pace = "{{ " + f"{dict(zip((host.name for host in hosts), paces))}[inventory_hostname]" + " }}"
        env = {
            "STEP_SECONDS": pace,
            "PYTHONPATH": self.packages,
            **(SEPARATE if "job_command" in variables else {}),
        }
        job = {"job_name": name, "job_src": "src", "job_env": env, "job_fetch": [], **variables}
        job["job_args"] = [f"--steps={steps}", f"--seed={seed}"]

        def metrics() -> list[Metrics]:
            path = f"{STATE}/data/jobs/{name}@*/output/metrics.jsonl"
            return [parse_metrics(host.run(f"cat {path}", check=False).stdout) for host in hosts]

        self.rig.play("train", **job, job_wait=False)
        if kills:
            began = self.rig.wait_for(lambda: all(found := metrics()) and found)[0][0]["at"]
            for at in kills:
                time.sleep(max(0, began + at - time.time()))
                signal_workers(hosts[-1], "KILL", "paced_gpt.py")
        if "job_command" in variables:  # The others need not finish, and a late one of torchft's cannot.
            self.rig.wait_for(lambda: any(line["step"] >= steps for line in metrics()[0]))
            self.rig.play("stop")
        self.rig.wait_for(lambda: self.rig.record()["ended_at"])  # Following it would take a core.
        if (record := self.rig.record())["state"] == "failed":
            raise RuntimeError(f"{method} failed: {record['failure']}")
        return Run(
            metrics(), hosts[-1].run(f"cat {STATE}/data/jobs/{name}/logs/*/output-*.log", check=False).stdout
        )


def part(lab: Lab, repeats: int) -> Iterator[Row]:
    return _on_three_hosts(lab, _unequal, repeats)


def killed(lab: Lab, repeats: int) -> Iterator[Row]:
    return _on_three_hosts(lab, _killed, repeats)


def _on_three_hosts(lab: Lab, rows: Callable[[Trial, range], Iterator[Row]], repeats: int) -> Iterator[Row]:
    """DDP and torchft run with the first seed only."""
    rig, source = Rig(lab, 3), lab.folder / "src"
    source.mkdir(exist_ok=True)
    for path in (EXAMPLES / "gpt.py", JOBS / "paced_gpt.py", JOBS / "torchft.sh"):
        shutil.copy(path, source)
    for host in rig.hosts:
        folder = host.add_packages("torchft==0.2.0", "opentelemetry-sdk==1.39.*")  # It fails on later ones.
    with rig.provisioned(node_volumes=[f"{folder}:{folder}:ro"]):
        yield from rows(Trial(rig, folder), range(repeats))


def _unequal(trial: Trial, seeds: range) -> Iterator[Row]:
    runs: dict[str, list[Run]] = {"islands": [], "each alone": []}
    for seed, method in product(seeds, runs):
        runs[method].append(trial.run(method, seed, UNEQUAL_STEPS, UNEQUAL))
    alone = runs["each alone"]
    # In about the same time, as these go at the slowest host's pace.
    runs |= {m: [trial.run(m, 0, UNEQUAL_STEPS // 4, UNEQUAL)] for m in ("DDP", "torchft")}
    shares = {
        m: [100 * run.speed(3) / own.speed(3) for run, own in zip(each, alone)] for m, each in runs.items()
    }
    speeds = {"steps a second alone": [Run([lines], "").speed(1) for lines in alone[0].hosts]}
    target = Target(median(shares["islands"]), "%", at_least=90)
    yield Row("Speeds 1:2:4: share of the summed throughput, %", shares, target, speeds)
    goals = [run.hosts[0][-1]["val_loss"] for run in alone]
    losses = {m: [run.hosts[0][-1]["val_loss"] for run in each] for m, each in runs.items()}
    yield Row("Speeds 1:2:4: the fastest host's last loss", losses)
    times = {m: [run.seconds_to(goal) for run, goal in zip(each, goals)] for m, each in runs.items()}
    target = Target(median(times["each alone"]) / median(times["islands"]), "x", at_least=1.6)
    yield Row("Speeds 1:2:4: to the last loss of the fastest alone, s", times, target)


def _killed(trial: Trial, seeds: range) -> Iterator[Row]:
    kept: defaultdict[str, list[float]] = defaultdict(list)
    losses: defaultdict[str, list[float]] = defaultdict(list)
    rounds = []
    for seed in seeds:
        killed = trial.run("islands", seed, EQUAL_STEPS, EQUAL, KILLS_AT)
        calm = trial.run("islands", seed, killed.steps // 3, EQUAL)
        kept["islands"].append(100 * killed.speed(2) / calm.speed(2))
        losses["islands"].append(killed.loss)
        losses["without faults"].append(calm.loss)
        pairs = re.findall(
            r"weights of round (\d+)\.(?:(?!weights of).)*?from round (\d+)", killed.last_log, re.S
        )
        rounds += [float(first) - float(taken) for taken, first in pairs]
    for method in ("DDP", "torchft"):  # One minute's steps, and so one kill.
        calm, killed = trial.run(method, 0, 200, EQUAL), trial.run(method, 0, 600, EQUAL, KILLS_AT[:1])
        kept[method].append(100 * killed.speed(2) / calm.speed(2))
    target = Target(median(kept["islands"]), "%", at_least=95)
    yield Row("A kill each minute: throughput that the survivors keep, %", kept, target)
    gap = 100 * (mean(losses["islands"]) / mean(losses["without faults"]) - 1)
    yield Row("A kill each minute: last loss at equal tokens", losses, Target(gap, "%", at_most=2))
    target = Target(max(rounds), " rounds", at_most=2)
    yield Row("From having the weights to contributing, rounds", {"islands": rounds}, target)
