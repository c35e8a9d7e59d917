"""What watching the workers costs, and how much of a job's time is left with a fault every five minutes."""

from __future__ import annotations

import time
from collections.abc import Iterator
from itertools import pairwise
from random import Random
from statistics import median

from wiretrain_lab import Lab

from .faults import KINDS
from .results import Row, Target
from .rig import JOBS, STATE, Metrics, Rig, parse_metrics

BETWEEN_FAULTS, STALL_SECONDS = 300, 30


def watch(lab: Lab, repeats: int) -> Iterator[Row]:
    rig = Rig(lab, 1)
    with rig.provisioned():
        costs = [rig.train(JOBS / "watched.py")[0] for _ in range(repeats)]
    shares = [100 * cost["share"] for cost in costs]
    target = Target(median(shares), "%", at_most=1)
    yield Row("The watch in a worker, % of its time", {"wiretrain": shares}, target, {"runs": costs})


def effective(lab: Lab, _: int) -> Iterator[Row]:
    """One long run, with each kind of fault once, in a random order and on random hosts."""
    rig, dice, struck = Rig(lab, 3), Random(0), []

    def steps() -> Metrics:
        logs = (host.run(f"cat {STATE}/data/home/steps", check=False).stdout for host in rig.hosts)
        return sorted((line for log in logs for line in parse_metrics(log)), key=lambda line: line["at"])

    with rig.provisioned():
        terms = {"job_min_nodes": 2, "job_max_restarts": 99, "job_stall_timeout": STALL_SECONDS}
        rig.play("train", job_src=str(JOBS), job_script="saving.py", job_wait=False, **terms)
        began = rig.wait_for(steps)[0]["at"]
        for number, kind in enumerate(dice.sample(list(KINDS), len(KINDS))):
            time.sleep(began + BETWEEN_FAULTS * (number + 0.25) + dice.uniform(0, 30) - time.time())
            struck.append((time.time(), kind, (host := dice.choice(rig.hosts)).name))
            KINDS[kind](host, "saving.py")
        time.sleep(began + BETWEEN_FAULTS * len(KINDS) - time.time())
        lines, record = steps(), rig.record()
    kept = list({line["step"]: line for line in lines}.values())  # A repeated step counts once.
    step_seconds = median(later["at"] - earlier["at"] for earlier, later in pairwise(kept))
    share = 100 * step_seconds * sum(line["hosts"] for line in kept) / (3 * BETWEEN_FAULTS * len(KINDS))
    details = {"faults": struck, "restarts": record["restarts"], "state": record["state"]}
    yield Row("Effective training time, %", {"wiretrain": [share]}, Target(share, "%", at_least=90), details)
