"""How the islands' updates are weighed, and how samplers come to differ."""

import subprocess
import sys

import pytest

from wiretrain_node.control import models, updates
from wiretrain_node.control.rounds import RoundCoordinator
from wiretrain_node.patches.islands import replica


def offer(steps=8, size=1.0, lr=1.0, progress=100, trained=1):
    return {"trained": trained, "progress": progress, "steps": steps, "size": size, "lr": lr, "seconds": 0}


def test_the_mean_stands_for_the_steps_of_the_fastest_island_and_counts_no_work_twice():
    steps, workers = {"a": 8, "b": 2, "c": 2}, {"a": 1, "b": 1, "c": 4}

    weights = updates.weights({host: offer(each) for host, each in steps.items()}, workers, offer(8))

    assert weights["a"] == pytest.approx(weights["b"]) == pytest.approx(weights["c"] / 4)
    assert sum(weights[host] * steps[host] for host in steps) == pytest.approx(8)


def test_an_island_whose_learning_rate_has_not_fallen_yet_counts_for_less():
    weights = updates.weights({"a": offer(lr=0.1), "b": offer()}, {"a": 1, "b": 1}, offer(lr=0.1))

    assert weights == pytest.approx({"a": 0.5, "b": 0.05})


@pytest.mark.parametrize(
    ("offers", "usual", "outliers"),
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
        ({"a": offer(size=50, trained=100), "b": offer()}, {"a": offer(), "b": offer()}, []),
        ({"a": offer(size=0.1, progress=900), "b": offer(1, size=0.9, progress=9)}, {}, []),
        ({"a": offer(size=0.1, progress=900), "b": offer(1, size=1e3, progress=9)}, {}, ["b"]),
    ],
    ids=[
        *("at once", "while its peer is late", "only faster", "all jump", "a peer slows", "alone"),
        *("resumed beside a new one", "new beside one that has cooled down", "a rate that is set wrongly"),
        *("the first to unfreeze", "a new optimizer beside a converged one", "more than that explains"),
    ],
)
def test_what_is_an_outlier(offers, usual, outliers):
    assert updates.outliers(offers, usual, peak_lr=bool(usual)) == outliers


def version(term, number):
    credit = {"work": 10, "round": number, "progress": 7}
    return {"term": term, "round": number, "round_id": f"{term}-{number}", "credits": {"c": credit}}


def coordinator_of_three(*, lead=None, term=0, kind=RoundCoordinator):
    nodes = {host: {"address": host, "procs": 1} for host in "abc"}
    terms = {"peer_timeout": 20, "join_timeout": 90, "min_nodes": 1, "islands": {"every": None, "lead": lead}}
    return kind({"nodes": nodes, **terms}, "test", 0, term=term)


def request(host, **facts):
    quiet = {"incarnation": 1, "rests": False, "step_seconds": 0, "progress": 1, "has_resumed": False}
    quiet |= {"model": "first", "first_model": "first", "batches": None, "is_ending": False}
    return {**replica.empty(), **quiet, "host": host, **facts}


def test_the_many_rounds_of_a_leader_that_was_cut_off_do_not_undo_the_others():
    coordinator = coordinator_of_three(term=1)
    coordinator.hear(request("b", model_version=version(1, 20)), 0)

    response = coordinator.hear(request("a", model_version=version(0, 500)), 0)

    assert (response["model_version"], response["is_behind"]) == (version(1, 20), True)


def test_a_new_coordinator_holds_no_round_before_it_has_heard_of_later_weights():
    coordinator = coordinator_of_three(term=1)
    coordinator.expected = ["b", "c"]

    assert [
        coordinator.hear(request("b", model_version=version(0, 3)), at)["round_id"] for at in (0, 15)
    ] == [None, None]
    assert coordinator.hear(request("c", model_version=version(0, 50)), 16)["model_version"] == version(0, 50)


def test_weights_that_a_new_coordinator_has_initialised_give_way_to_trained_ones():
    coordinator = coordinator_of_three(term=1)
    coordinator.awaited = ["b"]
    assert coordinator.hear(request("b"), 0)["initialises"]

    assert coordinator.hear(request("a", model_version=version(0, 500)), 1)["model_version"] == version(
        0, 500
    )


def test_a_lost_islands_share_outlives_the_coordinator():
    coordinator = coordinator_of_three(term=1)
    coordinator.hear(request("b", model_version=version(0, 3)), 0)

    island = coordinator.standing("c", "silent")

    assert (island["share"], island["last_round"], island["steps"]) == (1, 3, 7)


def initialiser(requests, *, lead=None, at=0):
    coordinator = coordinator_of_three(lead=lead)
    calls = [request(host, progress=steps, has_resumed=steps > 1) for host, steps in requests.items()]
    return [call["host"] for call in calls * 2 if coordinator.hear(call, at)["initialises"]][:1]


def test_fresh_weights_never_initialise_the_rounds_before_a_slow_island_has_loaded_its_checkpoint():
    assert initialiser({"a": 1, "b": 1}, at=3600) == []
    assert initialiser({"a": 1, "b": 1, "c": 500}, lead="a") == ["c"]


def test_the_last_result_initialises_them_before_an_island_with_more_steps():
    assert initialiser({"a": 900, "b": 400, "c": 500}, lead="b") == ["b"]


def at_the_first_model(**facts):
    leader = coordinator_of_three(kind=models.Models)
    for host in "abc":
        leader.hear(request(host, **facts), 0)
    return leader


def test_the_first_island_to_reach_a_second_model_waits_for_no_other():
    leader = at_the_first_model()

    assert leader.hear(request("b", model="second"), 1)["initialises"]
    assert not leader.hear(request("c", model="second"), 2)["initialises"]
    assert leader.problem() is None


def test_unless_that_may_bring_a_checkpoint():
    leader = at_the_first_model(has_resumed=True)

    assert [leader.hear(request("b", model="second"), at)["initialises"] for at in (1, 100)] == [False, True]


@pytest.mark.parametrize("has_resumed", [False, True])
def test_only_an_island_that_has_resumed_may_begin_with_another_model(has_resumed):
    leader = at_the_first_model()

    leader.hear(request("b", model="second", first_model="second", has_resumed=has_resumed, incarnation=2), 1)

    assert (leader.problem() is None) == has_resumed


def test_an_automatic_round_is_short_at_first_whatever_the_first_update_has_cost():
    def lasts(progress):
        coordinator = coordinator_of_three()
        coordinator._usual["a"] = offer() | {"seconds": 5}
        return coordinator._due_at({"a": request("a", progress=progress, step_seconds=0.01)}) / 0.01

    assert [round(lasts(progress)) for progress in (10, 100, 10_000)] == [8, 50, 256]


def test_no_island_is_advised_to_read_only_a_shard():
    """The job ends with the fastest island, so most of a slow one's shard would go unread."""
    assert "shard" not in models.SAME_BATCHES


ORDERS = """
import os, torch
from torch.utils import data
from wiretrain_node.patches import table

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
table.apply({table.ISLANDS})
second, same = orders()
assert all(one != other and sorted(one) == sorted(other) for one, other in zip(first, second))
assert (second, plain) == (orders()[0], same)
"""


def test_each_island_reads_all_rows_in_an_order_of_its_own():
    assert subprocess.run([sys.executable, "-c", ORDERS], check=False).returncode == 0
