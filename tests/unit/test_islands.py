"""How the islands' updates are weighed, and how samplers come to differ."""

import subprocess
import sys

import pytest
import torch

from wiretrain_node.launch import updates
from wiretrain_node.patches.islands.ledger import Ledger
from wiretrain_torch.weights import Weights


def offer(steps=8, size=1.0, lr=1.0):
    return {"steps": steps, "size": size, "lr": lr, "seconds": 0}


def test_updates_are_weighed_by_steps_and_workers():
    weights = updates.weights(
        {"a": offer(8), "b": offer(2), "c": offer(2)}, {"a": 1, "b": 1, "c": 4}, offer(8)
    )

    assert weights["a"] == pytest.approx(4 * weights["b"]) == pytest.approx(weights["c"])
    assert 1 < sum(weights.values()) <= updates.LONGEST_STRETCH + 1e-9


def test_an_island_whose_learning_rate_has_not_fallen_yet_counts_for_less():
    weights = updates.weights({"a": offer(lr=0.1), "b": offer()}, {"a": 1, "b": 1}, offer(lr=0.1))

    assert weights == pytest.approx({"a": 0.5, "b": 0.05})


@pytest.mark.parametrize(
    ("offers", "usual", "wild"),
    [
        ({"a": offer(), "b": offer(size=50)}, {}, ["b"]),
        ({"b": offer(size=50)}, {"a": offer(), "b": offer()}, ["b"]),
        ({"a": offer(1), "b": offer(20, size=20)}, {"a": offer(1), "b": offer(20, size=1)}, []),
        ({"a": offer(size=50), "b": offer(size=50)}, {"a": offer(), "b": offer()}, []),
        ({"a": offer(size=0.01), "b": offer()}, {"b": offer()}, []),
        ({"a": offer(size=50)}, {"a": offer()}, []),
    ],
    ids=["at once", "while its peer is late", "only faster", "all jump", "a peer warms up", "alone"],
)
def test_what_is_wild(offers, usual, wild):
    assert updates.wild(offers, usual) == wild


@pytest.mark.parametrize("bits", [8, 2])
def test_rounds_lose_no_work_and_keep_the_steps_that_were_made_meanwhile(bits):
    torch.manual_seed(0)
    models = {host: torch.zeros(3000) for host in "ab"}
    ledgers = {host: Ledger(Weights([model]), bits) for host, model in models.items()}
    moves = {host: torch.randn(2, 3000) for host in "ab"}
    for host, model in models.items():
        model.add_(moves[host][0])
    for number in range(40):
        codes = {host: ledger.update()[0] for host, ledger in ledgers.items()}
        assert codes["a"].shape == ledgers["b"].blank_codes().shape
        for host, ledger in ledgers.items():
            models[host] += moves[host][1] * (number == 0)
            ledger.step(codes, {"a": 0.75, "b": 0.25}, host, progress=0)
            ledger.settle()

    assert torch.equal(ledgers["a"].state, ledgers["b"].state)
    torch.testing.assert_close(
        models["b"], 0.75 * moves["a"].sum(0) + 0.25 * moves["b"].sum(0), atol=1e-3, rtol=0
    )


ORDERS = """
import os, torch
from torch.utils import data
from wiretrain_node.patches.islands import hooks

def orders():
    torch.manual_seed(0)
    rows = range(50)
    shuffled = [
        data.RandomSampler(rows),
        data.RandomSampler(rows, generator=torch.Generator().manual_seed(1)),
        data.SubsetRandomSampler(rows),
        data.WeightedRandomSampler([1] * 50, 50, replacement=False),
    ]
    ranks = [row for rank in (0, 1) for row in data.DistributedSampler(rows, 2, rank)]
    return [*map(list, shuffled), ranks], list(data.DistributedSampler(rows, 2, 0, shuffle=False))

first, plain = orders()
os.environ["WIRETRAIN_ISLAND"] = "1"
hooks.reseed_torch(data)
second, same = orders()
assert all(one != other and sorted(one) == sorted(other) for one, other in zip(first, second))
assert (second, plain) == (orders()[0], same)
"""


def test_each_island_reads_all_rows_in_an_order_of_its_own():
    assert subprocess.run([sys.executable, "-c", ORDERS], check=False).returncode == 0
