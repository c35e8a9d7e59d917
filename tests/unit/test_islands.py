"""How the islands' updates are weighed, and how samplers come to differ."""

import subprocess
import sys

import pytest
import torch

from wiretrain_node.launch import updates
from wiretrain_node.launch.convener import Convener
from wiretrain_node.patches.islands import duties
from wiretrain_node.patches.islands.ledger import Ledger
from wiretrain_torch.weights import Weights


def offer(steps=8, size=1.0, lr=1.0, progress=100):
    return {"progress": progress, "steps": steps, "size": size, "lr": lr, "seconds": 0}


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
        ({"a": offer(), "b": offer(size=0.01, lr=0.01, progress=8)}, {}, []),
        ({"a": offer(size=0.01, lr=0.01), "b": offer(progress=60)}, {"a": offer(size=0.01, lr=0.01)}, []),
        ({"a": offer(), "b": offer(size=50, lr=50)}, {}, ["b"]),
    ],
    ids=[
        *("at once", "while its peer is late", "only faster", "all jump", "a peer slows", "alone"),
        *("resumed beside a new one", "new beside one that has cooled down", "a rate that is set wrongly"),
    ],
)
def test_what_is_wild(offers, usual, wild):
    assert updates.wild(offers, usual, peak_lr=bool(usual)) == wild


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
    made = 0.75 * moves["a"].sum(0) + 0.25 * moves["b"].sum(0)
    torch.testing.assert_close(0.75 * models["a"] + 0.25 * models["b"], made, atol=1e-4, rtol=0)
    assert (models["b"] - made).norm() < {8: 1e-4, 2: 0.1}[bits] * made.norm()


def founder(presences, *, lead=None, at=0):
    nodes = {host: {"address": host, "procs": 1} for host in "abc"}
    terms = {"peer_timeout": 20, "join_timeout": 90, "min_nodes": 1, "islands": {"every": None, "lead": lead}}
    convener = Convener({"nodes": nodes, **terms}, "test", 0)
    quiet = {**duties.empty(), "life": 1, "rests": False, "step_seconds": 0}
    calls = [quiet | {"host": h, "progress": n, "has_resumed": n > 1} for h, n in presences.items()]
    return [call["host"] for call in calls * 2 if convener.hear(call, at)["founds"]][:1]


def test_fresh_weights_never_found_the_rounds_before_a_slow_island_has_loaded_its_checkpoint():
    assert founder({"a": 1, "b": 1}, at=3600) == []
    assert founder({"a": 1, "b": 1, "c": 500}, lead="a") == ["c"]


def test_the_last_result_founds_them_before_an_island_with_more_steps():
    assert founder({"a": 900, "b": 400, "c": 500}, lead="b") == ["b"]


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
