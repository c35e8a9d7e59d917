"""What wiretrain itself costs: on the controller, before the first step, and on an idle node."""

from __future__ import annotations

import json
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import median

from wiretrain_lab import Lab

from .baseline import baseline
from .memory import peak_megabytes
from .results import Row, Target, alternate, ratio
from .rig import JOBS, Metrics, Rig, parse_metrics, timed

PLANNED_HOSTS = 1000
PLANS_A_REPEAT = 7  # On shared cores, a command of one second can take twice as long as the one before.
IDLE_SECONDS = 20


@cache
def _resting(lab: Lab, size: int, repeats: int) -> tuple[Row, Row]:
    """Two parts report these."""
    rig = Rig(lab, size)
    with rig.provisioned():
        contenders = rig.pings()
        contenders["wiretrain"] = partial(rig.play, "provision")
        runs = alternate(contenders, repeats=repeats)
        megabytes = [peak_megabytes(rig.playbook("provision"), lab.folder) for _ in range(repeats)]
    return (
        Row(f"provision.yml with nothing to change, {size} hosts, s", runs),
        Row(f"The controller's memory, {size} hosts, MB", {"wiretrain": megabytes}),
    )


def provision(lab: Lab, repeats: int) -> Iterator[Row]:
    for size in (3, 10):
        row, _ = _resting(lab, size, repeats)
        yield replace(row, target=Target(ratio(row.runs, "wiretrain", "ping"), "x", at_most=4))


def growth(lab: Lab, repeats: int) -> Iterator[Row]:
    for size in (3, 10, 30):
        yield from _resting(lab, size, repeats)


def start(lab: Lab, repeats: int) -> Iterator[Row]:
    code = shutil.copytree(JOBS, lab.folder / JOBS.name)

    def first_step(train: Callable[..., Metrics]) -> float:
        began = time.time()  # The lab's hosts share this clock.
        (code / "edited").write_text(str(began))  # So that wiretrain has code to send every time.
        return train(code / "one_step.py")[0]["clock"] - began

    def typed(verb: str, script: Path) -> Metrics:
        command = [
            "wiretrain",
            verb,
            "-i",
            str(rig.inventory),
            "-e",
            f"job_results_dir={results}",
            script.name,
        ]
        timed(command, script.parent)
        return parse_metrics((results / "default" / rig.hosts[0].name / "output/metrics.jsonl").read_text())

    def after_a_pause(script: Path) -> Metrics:
        """A node keeps torchrun and its workers loaded for half an hour after a launch."""
        for host in rig.hosts:
            host.run("pkill --full 'patches/[t]orchrun.py'", check=False)
        return typed("run", script)

    rig, results = Rig(lab, 3), lab.folder / "results"
    with rig.provisioned(), baseline(rig) as by_hand:
        typed("run", code / "one_step.py")
        contenders: dict[str, Callable[[], float]] = {
            **rig.pings(),
            "baseline": partial(first_step, by_hand.train),
            "wiretrain run": partial(first_step, partial(typed, "run")),
            "wiretrain train": partial(first_step, partial(typed, "train")),
            "run, after a pause": partial(first_step, after_a_pause),
        }
        runs = alternate(contenders, repeats=repeats)
    target = Target(ratio(runs, "wiretrain run", "baseline"), "x", at_most=1)
    yield Row("To the first step, 3 hosts, s", runs, target)


def plan(lab: Lab, repeats: int) -> Iterator[Row]:
    """Neither command contacts a host."""
    inventory = lab.folder / "planned"
    hosts = "".join(f"gpu{number} ansible_host=gpu{number}.example\n" for number in range(PLANNED_HOSTS))
    inventory.write_text(f"[gpus]\n{hosts}[all:vars]\nmesh_subnet=10.100.0.0/16\n")
    commands = {
        "ansible-inventory": ["ansible-inventory", "-i", str(inventory), "--list"],
        "wiretrain": ["wiretrain", "plan", "-i", str(inventory), "--json"],
    }
    contenders = {name: partial(timed, command, lab.folder) for name, command in commands.items()}
    runs = alternate(contenders, repeats=repeats * PLANS_A_REPEAT)
    target = Target(ratio(runs, "wiretrain", "ansible-inventory"), "x", at_most=3)
    yield Row(f"plan, {PLANNED_HOSTS} hosts, s", runs, target)
    megabytes = [peak_megabytes(commands["wiretrain"], lab.folder) for _ in range(repeats)]
    yield Row("Its memory, MB", {"wiretrain": megabytes}, Target(median(megabytes), " MB", at_most=500))


def idle(lab: Lab, repeats: int) -> Iterator[Row]:
    rig = Rig(lab, 3)
    with rig.provisioned():
        probe = (JOBS / "watch_supervisor.py").read_bytes()
        command = f"docker exec -i wiretrain python3 -S - {IDLE_SECONDS}"
        samples = [json.loads(rig.hosts[0].run(command, input=probe).stdout) for _ in range(repeats)]
    for key, unit, most in (("percent", "% of a core", 1), ("megabytes", " MB", 40)):
        runs = [sample[key] for sample in samples]
        yield Row(
            f"An idle supervisor, {unit.strip()}",
            {"wiretrain": runs},
            Target(median(runs), unit, at_most=most),
        )
