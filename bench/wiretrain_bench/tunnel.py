"""The rate of an all-reduce between two nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from wiretrain_lab import Lab, Link

from .baseline import Baseline, baseline
from .results import Row, Target, alternate, ratio
from .rig import JOBS, Metrics, Rig
from .training import step_seconds

SCRIPT = JOBS / "all_reduce.py"
MBIT = 100
LONG_LINK = Link(mbit=MBIT, delay_ms=25)
OTHER_METHODS = {
    "both-ways": "as one message each way",
    "one-way": "as one message, one way",
}


def mbit_s(metrics: Metrics) -> float:
    """Each of two nodes sends as many bytes as the tensor has."""
    return sum(line["bytes"] for line in metrics) * 8 / 1e6 / sum(line["seconds"] for line in metrics)


def launchers(rig: Rig, by_hand: Baseline) -> dict[str, Callable[..., Metrics]]:
    return {"baseline": by_hand.train, "wiretrain": rig.train}


def rates(rig: Rig, by_hand: Baseline, repeats: int, *arguments: str) -> dict[str, list[float]]:
    trains = launchers(rig, by_hand)
    contenders = {name: partial(train, SCRIPT, *arguments) for name, train in trains.items()}
    return {name: list(map(mbit_s, runs)) for name, runs in alternate(contenders, repeats=repeats).items()}


def fast(lab: Lab, repeats: int) -> Iterator[Row]:
    rig = Rig(lab, 2)
    for mtu, least in ((1500, 5), (9000, 8)):
        with rig.provisioned(mtu=mtu), baseline(rig) as by_hand:
            runs = rates(rig, by_hand, repeats)
        target = Target(ratio(runs, "wiretrain", "baseline"), "x", at_least=least)
        yield Row(f"All-reduce on a {mtu}-byte link, Mbit/s", runs, target)


def shaped(lab: Lab, repeats: int) -> Iterator[Row]:
    rig = Rig(lab, 2)
    with rig.provisioned(), baseline(rig) as by_hand:
        for round_trip, least in ((0, 88), (50, None)):
            with rig.hosts[0].shaped(Link(mbit=MBIT, delay_ms=round_trip / 2)):
                runs = rates(rig, by_hand, repeats)
            share = 100 * median(runs["wiretrain"]) / MBIT
            target = Target(share, "% of the link", at_least=least) if least else None
            yield Row(f"All-reduce at {MBIT} Mbit/s, {round_trip} ms round trip, Mbit/s", runs, target)
        for method, words in OTHER_METHODS.items():
            with rig.hosts[0].shaped(LONG_LINK):
                runs = rates(rig, by_hand, repeats, method)
            yield Row(f"The same {words}, Mbit/s", runs)
        with rig.hosts[0].shaped(LONG_LINK):
            trains = launchers(rig, by_hand)
            steps = {name: partial(step_seconds, train, after=2, steps=8) for name, train in trains.items()}
            runs = alternate(steps, repeats=repeats)
        yield Row("A step of the GPT with plain DDP on that link, s", runs)
