"""Which of the islands' updates are used in a round, and with what weight. Pure."""

from __future__ import annotations

import math
from collections.abc import Mapping
from statistics import median

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import Offer

JUMP = 5  # An update is an outlier if it is so many times both the island's usual one and its peers'.


def outliers(offers: Mapping[str, Offer], usual: Mapping[str, Offer], peak_lr: float) -> list[str]:
    """`usual` has each island's last update that was used, and `peak_lr` the highest rate of any such.

    An island that has no peer is never an outlier. Only those count that train as many of the weights.
    """

    def is_outlier(host: str, offer: Offer) -> bool:
        def allows(other: Offer, power: int = 1) -> float:
            # A higher rate excuses a longer move if it is on the schedule, or if the other is warming up.
            is_scheduled = offer["lr"] <= 2 * peak_lr or 4 * other["progress"] < offer["progress"]
            rate = max(1, offer["lr"] / other["lr"]) if is_scheduled and other["lr"] else 1
            return float(JUMP * other["size"] * rate * max(1, offer["steps"] / other["steps"]) ** power)

        # At the start, an island with twice the steps has also got twice as far in its warm-up.
        power = 1 if host in usual else 2
        others = (each for name, each in {**usual, **offers}.items() if name != host)
        peers = [each for each in others if each["trained"] == offer["trained"]]
        limit = median(list(filter(None, (allows(each, power) for each in peers))) or [math.inf])
        # A new Adam moves each weight by about its rate in each step. An old one is held back by the larger
        # gradients that it remembers, so it is no measure for an island that has started again.
        is_new = all(4 * offer["progress"] < each["progress"] for each in peers)
        if is_new and offer["lr"] <= 2 * max([peak_lr, *(each["lr"] for each in peers)]):
            limit = max(limit, offer["lr"] * offer["steps"] * math.sqrt(offer["trained"]))
        return offer["size"] > max(limit, allows(usual[host]) if host in usual else 0)

    return [host for host, offer in offers.items() if is_outlier(host, offer)]


def weights(offers: Mapping[str, Offer], workers: Mapping[str, int], lead: Offer) -> dict[str, float]:
    """Such that the mean stands for the steps of the fastest island.

    A slow island's move is shorter already, so its weight is not. One whose learning rate has not fallen as
    far as the `lead`'s counts for less.
    """
    most = max(offer["steps"] for offer in offers.values())
    work = sum(workers[host] * offer["steps"] / most for host, offer in offers.items())
    return {
        host: workers[host] / work * (lead["lr"] / offer["lr"] if offer["lr"] > lead["lr"] else 1)
        for host, offer in offers.items()
    }
