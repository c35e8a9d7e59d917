"""The GPT example on two nodes and a slow link, with compressed gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from wiretrain_lab import Lab, Link

from .baseline import baseline
from .results import Row, Target, alternate, ratio
from .rig import EXAMPLES, Metrics, Rig

DDP = EXAMPLES / "gpt.py"
# 3.2M parameters. The learning rate is the best of four for DDP, on another seed than the default.
MODEL = ("--width=256", "--layers=4", "--lr=7e-4", "--checkpoint-interval=1000")
CURVE = ("--log-interval=50", "--eval-interval=50")
DDP_STEPS = 400
COMPRESSIONS = {"none": None, "fp16": 1.6, "bf16": None, "powersgd": 3}  # With the speed-up to reach.
POWERSGD_START = 10


def ddp_curve(rig: Rig, compression: str) -> Metrics:
    """On the fast link, as the loss after a step depends on neither the run nor the link."""
    return rig.train(DDP, *MODEL, *CURVE, f"--steps={DDP_STEPS}", job_compression=compression)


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
