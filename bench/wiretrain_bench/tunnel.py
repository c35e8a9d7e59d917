"""The rate of an all-reduce between two nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from wiretrain_lab import Lab, Link

from .baseline import Baseline, baseline
from .results import Row, Target, alternate, ratio
from .rig import JOBS, Metrics, Rig

SCRIPT = JOBS / "all_reduce.py"
MBIT = 100
OTHER_METHODS = {
    "halves": "in two halves at once",
    "both-ways": "as one message each way",
    "one-way": "as one message, one way",
}


def mbit_s(metrics: Metrics) -> float:
    """Each of two nodes sends as many bytes as the tensor has."""
    return sum(line["bytes"] for line in metrics) * 8 / 1e6 / sum(line["seconds"] for line in metrics)


def rates(rig: Rig, by_hand: Baseline, repeats: int, *arguments: str) -> dict[str, list[float]]:
    launchers: dict[str, Callable[..., Metrics]] = {"baseline": by_hand.train, "wiretrain": rig.train}
    contenders = {name: partial(train, SCRIPT, *arguments) for name, train in launchers.items()}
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
        for round_trip, least in ((0, 88), (50, 80)):
            with rig.hosts[0].shaped(Link(mbit=MBIT, delay_ms=round_trip / 2)):
                runs = rates(rig, by_hand, repeats)
            target = Target(100 * median(runs["wiretrain"]) / MBIT, "% of the link", at_least=least)
            yield Row(f"All-reduce at {MBIT} Mbit/s, {round_trip} ms round trip, Mbit/s", runs, target)
        for method, words in OTHER_METHODS.items():
            with rig.hosts[0].shaped(Link(mbit=MBIT, delay_ms=25)):
                runs = rates(rig, by_hand, repeats, method)
            yield Row(f"The same {words}, Mbit/s", runs)
