"""How soon a large save is safe on three hosts, and what that costs the job."""

from __future__ import annotations

from collections.abc import Iterator

from wiretrain_lab import Lab

from .results import Row, Target, ratio
from .rig import JOBS, Metrics, Rig

SMALL, LARGE = 200, 2000


def part(lab: Lab, repeats: int) -> Iterator[Row]:
    rig = Rig(lab, 3)
    memory: dict[str, list[float]] = {}
    with rig.provisioned():
        for megabytes in (SMALL, LARGE):
            arguments = (str(megabytes), str(repeats))
            metrics = rig.train(JOBS / "large_saves.py", *arguments, job_checkpoint_dir="out")
            runs = _runs(metrics, {"plain TCP": "tcp", "wiretrain": "safe"})
            target = Target(ratio(runs, "wiretrain", "plain TCP"), "x", at_most=1.3)
            yield Row(f"Until three hosts hold {megabytes} MB, s", runs, target)
            runs = _runs(metrics, {"no save": "quiet", "wiretrain": "busy"})
            target = Target(ratio(runs, "wiretrain", "no save"), "x", at_most=1.05)
            yield Row("A step meanwhile, s", runs, target)
            memory |= _runs(metrics, {f"{megabytes} MB": "memory"})
    target = Target(ratio(memory, f"{LARGE} MB", f"{SMALL} MB"), "x", at_most=1.1)
    yield Row("The mirror's peak memory, MB", memory, target)


def _runs(metrics: Metrics, keys: dict[str, str]) -> dict[str, list[float]]:
    return {name: [line[key] for line in metrics] for name, key in keys.items()}
