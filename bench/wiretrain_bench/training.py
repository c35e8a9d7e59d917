"""The GPT example on two nodes and a slow link: with compressed gradients, and with DiLoCo."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

from wiretrain_lab import Lab, Link

from .baseline import baseline
from .results import Row, Target, alternate, ratio
from .rig import EXAMPLES, Metrics, Rig

DDP, DILOCO = EXAMPLES / "gpt.py", EXAMPLES / "gpt_diloco.py"
# 3.2M parameters. The learning rate is the best of four for DDP, on another seed than the default.
MODEL = ("--width=256", "--layers=4", "--lr=7e-4", "--checkpoint-interval=1000")
CURVE = ("--log-interval=50", "--eval-interval=50")
DDP_STEPS = 400
COMPRESSIONS = {"none": None, "fp16": 1.6, "bf16": None, "powersgd": 3}  # With the speed-up to reach.
POWERSGD_START = 10


class SlowLink(NamedTuple):
    mbit: int
    least_speed_up: float
    timed_ddp_steps: int
    diloco_steps: int
    diloco_flags: tuple[str, ...]


# A faster link allows more exchanges, and so needs fewer steps. These too were chosen on another seed.
SLOW_LINKS = (
    SlowLink(100, 4, 6, 500, ("--every=10", "--overlap=2")),
    SlowLink(20, 15, 2, 550, ("--every=25", "--overlap=10")),
)

_curves: dict[str, Metrics] = {}


def ddp_curve(rig: Rig, compression: str) -> Metrics:
    """Taken once, and on the fast link: the loss after a step depends on neither the run nor the link."""
    if compression not in _curves:
        _curves[compression] = rig.train(
            DDP, *MODEL, *CURVE, f"--steps={DDP_STEPS}", job_compression=compression
        )
    return _curves[compression]


def step_seconds(train: Callable[..., Metrics], *, after: int, steps: int) -> float:
    lines = train(DDP, *MODEL, f"--steps={after + steps}", f"--log-interval={after}", "--eval-interval=1000")
    clock = {line["step"]: line["seconds"] for line in lines}
    return (clock[after + steps] - clock[after]) / steps


def compression(lab: Lab, repeats: int) -> Iterator[Row]:
    rig = Rig(lab, 2)
    with rig.provisioned():
        with baseline(rig) as by_hand, rig.hosts[0].shaped(Link(mbit=100)):
            contenders = {"baseline": partial(step_seconds, by_hand.train, after=1, steps=6)}
            for method in COMPRESSIONS:
                train = partial(rig.train, job_compression=method, job_powersgd_start=POWERSGD_START)
                after = POWERSGD_START if method == "powersgd" else 1
                contenders[method] = partial(step_seconds, train, after=after, steps=6)
            runs = alternate(contenders, repeats=repeats)
        for method, least in COMPRESSIONS.items():
            yield Row(
                f"A step with job_compression={method} at 100 Mbit/s, s",
                {"baseline": runs["baseline"], "wiretrain": runs[method]},
                Target(ratio(runs, "baseline", method), "x", at_least=least) if least else None,
            )
        losses = {method: [ddp_curve(rig, method)[-1]["val_loss"]] for method in COMPRESSIONS}
    yield Row(f"Validation loss after {DDP_STEPS} steps", losses)


def diloco(lab: Lab, repeats: int) -> Iterator[Row]:
    rig = Rig(lab, 2)
    with rig.provisioned(), baseline(rig) as by_hand:
        ddp = ddp_curve(rig, "none")
        goal = ddp[-1]["val_loss"]
        for mbit, least, timed, steps, flags in SLOW_LINKS:
            train = partial(rig.train, DILOCO, *MODEL, *CURVE, f"--steps={steps}", *flags)
            control = train("--alone")
            ddp_seconds, curves = [], []
            with rig.hosts[0].shaped(Link(mbit=mbit)):
                for _ in range(repeats):
                    ddp_seconds.append(DDP_STEPS * step_seconds(by_hand.train, after=1, steps=timed))
                    curves.append(train())
            runs = {"baseline": ddp_seconds, "wiretrain": [reached(curve, goal) for curve in curves]}
            middle = sorted(curves, key=lambda curve: curve[-1]["seconds"])[len(curves) // 2]
            paced = [line | {"seconds": line["step"] / DDP_STEPS * median(ddp_seconds)} for line in ddp]
            shown = {"DDP": paced, "DiLoCo": middle, "No communication": control}
            yield Row(
                f"To DDP's loss at {mbit} Mbit/s, s",
                runs,
                Target(ratio(runs, "baseline", "wiretrain"), "x", at_least=least),
                {
                    "mbit": mbit,
                    "goal": goal,
                    "curves": {name: _points(curve) for name, curve in shown.items()},
                },
            )
            yield _losses(shown, steps)
    yield _losses(shown, DDP_STEPS)


def _losses(curves: dict[str, Metrics], step: int) -> Row:
    losses = {
        name: [line["val_loss"]] for name, curve in curves.items() for line in curve if line["step"] == step
    }
    return Row(f"Validation loss after {step} steps", losses)


def reached(curve: Metrics, loss: float) -> float:
    return next((line["seconds"] for line in curve if line.get("val_loss", math.inf) <= loss), math.inf)


def _points(curve: Metrics) -> list[list[float]]:
    return [[line["seconds"], line["val_loss"]] for line in curve if line["step"] and "val_loss" in line]
