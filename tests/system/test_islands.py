"""job_islands under real supervisors, with real torch."""

import re

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import holdings, world

from ..waiting import wait_for
from .pair import PROGRAMS, supervised

SCRIPT = (PROGRAMS / "island.py").read_text()
FEATURES = (PROGRAMS / "island_features.py").read_text()
ADAM = "torch.optim.AdamW(model.parameters(),"
ZERO = "ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW,"
ISLANDS = {
    "islands": {"every": None, "bits": 8, "lead": None},
    "min_nodes": 1,
    "max_restarts": 3,
    "peer_timeout": 6,
}


@pytest.fixture
def real(tmp_path):
    with supervised(tmp_path, real_torch=True) as pair:
        yield pair


def await_islands(pair, what, condition):
    def holds(status):
        job = status["job"] or {}
        assert not job.get("ended_at"), job
        return len(job.get("islands", ())) == 2 and condition(job["islands"])

    return pair.a.wait_for(what, holds)["job"]


def await_rounds(pair, count, host="b"):
    """Until this island has contributed to a round that is so many later than any so far."""
    islands = await_islands(pair, "a round", lambda islands: islands["a"]["last_round"])["islands"]
    goal = max(each["last_round"] or 0 for each in islands.values()) + count
    return await_islands(pair, f"round {goal}", lambda islands: (islands[host]["last_round"] or 0) >= goal)


def await_learning(pair):
    """How many rounds that takes depends on the islands' speeds."""
    wait_for(lambda: all("is sure of both halves" in each.log for each in pair), "both halves", 420)


def tell(supervisor, what):
    (supervisor.data.current_src / what).touch()


def test_unequal_islands_learn_as_one_and_outlive_a_death_an_outlier_and_nans(real):
    real.launch(SCRIPT, **ISLANDS, checkpoint_dir="/job/src/out")
    await_learning(real)
    islands = await_rounds(real, 2)["islands"]
    assert islands["a"]["share"] > islands["b"]["share"] > 0.1

    tell(real.b, "outlier")
    await_islands(real, "the drop", lambda islands: islands["b"]["dropped"])
    tell(real.b, "nan")
    await_islands(real, "the restart", lambda islands: islands["b"]["state"] == "starting")
    await_rounds(real, 2, host="a")
    await_rounds(real, 2)
    tell(real.a, "end")
    job = real.outcome()

    assert (job["state"], job["result"]) == ("succeeded", "a")
    assert [restart["cause"][:40] for restart in job["restarts"]] == [
        "b: its weights are no longer finite, and"
    ]
    assert real.a.log.count("begins as") == 1
    assert re.findall("knowing (.*)", real.b.log)[-1] == "16 and 16"  # After its first step.
    assert "ends knowing 16 and 16" in real.a.log
    ids = [holdings.holdings(each.data, None, each.name)[0]["checkpoint"] for each in real]
    assert (ids[0]["id"][1] > job["attempt"], ids[1]) == (True, None)


@pytest.mark.long
def test_the_others_train_on_while_the_leaders_node_restarts(real):
    real.launch(SCRIPT, **ISLANDS)
    await_learning(real)

    real.a.restart()
    await_rounds(real, 2, host="a")
    tell(real.b, "end")

    assert real.outcome()["result"] == "b"
    assert real.b.log.count("begins as") == 1
    assert re.findall("knowing (.*)", real.a.log)[-1] == "16 and 16"


@pytest.mark.long
def test_an_island_that_ends_while_it_is_cut_off_is_not_the_result(real):
    real.launch(SCRIPT, **ISLANDS)
    await_rounds(real, 2)
    real.b.node.run("iptables", "-I", "OUTPUT", "-o", "wg0", "-j", "DROP")
    await_islands(real, "the silence", lambda islands: islands["b"]["state"] == "silent")
    await_rounds(real, 5, host="a")
    tell(real.b, "end")
    real.b.await_log("ends knowing")
    real.b.node.run("iptables", "-D", "OUTPUT", "-o", "wg0", "-j", "DROP")

    await_islands(real, "its report", lambda islands: islands["b"]["state"] == "ended out of touch")
    tell(real.a, "end")

    assert real.outcome()["result"] == "a"


def with_two_workers_on_b(pair):
    nodes = {host: node | {"procs": 1 + (host == "b")} for host, node in pair.plan.launch["nodes"].items()}
    return ISLANDS | {"nodes": world.seat(nodes, nodes)}


def await_both(pair, words):
    def is_said():
        assert not (job := pair.a.status()["job"] or {}).get("ended_at"), job
        return all(words in each.log for each in pair)

    wait_for(is_said, words, 240)


def test_islands_begin_alike_and_share_a_layer_that_is_unfrozen_and_a_second_model(real):
    real.launch(FEATURES, command=["train.py", "frozen"], **with_two_workers_on_b(real))

    for name in ("head", "body"):
        await_both(real, f"has learnt {name}")
        for each in real:
            tell(each, name)
    await_both(real, "has learnt second")
    tell(real.b, "second")

    assert real.outcome()["state"] == "succeeded"
    first, *others = re.findall("holds (.*)", real.a.log + real.b.log)
    assert others == [first] * 2


@pytest.mark.long
def test_islands_of_unlike_numbers_of_workers_learn_one_model_under_fsdp2(real):
    real.launch(FEATURES, command=["train.py", "sharded"], **with_two_workers_on_b(real))

    await_both(real, "has learnt shards")
    tell(real.b, "shards")

    assert real.outcome()["state"] == "succeeded"


@pytest.mark.long
def test_a_gan_trains_with_other_noise_on_each_island(real):
    real.launch(FEATURES, command=["train.py", "gan"], **ISLANDS)

    await_both(real, "draws")
    await_rounds(real, 2)
    tell(real.a, "gan")

    assert real.outcome()["state"] == "succeeded"
    assert len(set(re.findall("draws (.*)", real.a.log + real.b.log))) == 2


@pytest.mark.long
def test_an_island_that_ends_before_it_has_met_another_does_not_succeed(real):
    real.launch(
        SCRIPT.replace("10**5", "30"), **ISLANDS | {"islands": {"every": 10**4, "bits": 8, "lead": None}}
    )

    job = real.outcome()

    assert job["state"] == "failed"
    assert "its model is one host's" in job["detail"]


@pytest.mark.long
def test_a_worker_that_exits_with_an_error_does_not_wait_for_the_others(real):
    script = SCRIPT.replace(
        "    if step == 0:", "    if (step, dist.get_rank()) == (5, 1):\n        exit(3)\n    if step == 0:"
    )
    real.launch(script, **with_two_workers_on_b(real) | {"min_nodes": 2, "max_restarts": 0})

    assert "exited with status" in real.outcome()["detail"]


@pytest.mark.long
def test_workers_with_parts_of_one_model_are_refused(real):
    script = SCRIPT.replace(
        "optimizer =", "torch.nn.init.constant_(model[1].weight, dist.get_rank())\noptimizer ="
    )
    real.launch(script, **with_two_workers_on_b(real) | {"min_nodes": 2, "max_restarts": 0})

    assert "b: job_islands needs each worker to have the whole model" in real.outcome()["detail"]


@pytest.mark.long
@pytest.mark.parametrize("optimizer", [ADAM, ZERO], ids=["AdamW", "ZeroRedundancyOptimizer"])
def test_an_islands_workers_stay_equal(real, optimizer):
    script = "from torch.distributed.optim import ZeroRedundancyOptimizer\n" + SCRIPT.replace(ADAM, optimizer)
    real.launch(script, **with_two_workers_on_b(real))
    await_learning(real)

    tell(real.b, "end")

    assert real.outcome()["result"] == "b"
    first, second = re.findall("ends knowing 16 and 16 with (.*)", real.b.log)
    assert first == second


@pytest.mark.long
def test_islands_that_read_the_same_batches_are_stopped(real):
    real.launch(SCRIPT, **ISLANDS, env={"SAME": "1"})

    job = real.outcome()

    assert job["state"] == "failed"
    assert re.match(r"a, b: these islands read the same batches.*\$WIRETRAIN_ISLAND", job["detail"])


@pytest.mark.long
def test_a_saturated_link_starves_no_heartbeat(real):
    for each in real:  # Seconds of queue, as in a home router.
        each.status()
        each.node.run(
            "tc",
            "qdisc",
            "add",
            "dev",
            "wg0",
            "root",
            "tbf",
            "rate",
            "4mbit",
            "burst",
            "16k",
            "latency",
            "20s",
        )
    ballast = "model[0].ballast = torch.nn.Linear(1000, 1000)\noptimizer ="
    real.launch(SCRIPT.replace("optimizer =", ballast), **ISLANDS)

    job = await_rounds(real, 1)

    assert (job["restarts"], "silent" in real.a.log) == ([], False)
    assert real.b.log.count("has taken the shared weights") == 1


@pytest.mark.long
@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_a_framework_learns_what_only_the_other_island_has_seen(real, framework):
    script = (PROGRAMS / "frameworks.py").read_text()
    real.launch(
        script,
        command=["train.py", framework],
        env={"FORWARD_SECONDS": "0.05"},  # Islands wait for no round, so four steps must outlast one.
        **ISLANDS | {"islands": {"every": 4, "bits": 8, "lead": None}},
    )

    job = real.outcome()

    assert job["state"] == "succeeded", job
    assert int(re.findall(r"knows (\d+)", getattr(real, job["result"]).log)[0]) >= 12


@pytest.mark.long
@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_a_frameworks_sampler_gives_each_island_other_batches_of_one_dataset(real, framework):
    script = (PROGRAMS / "frameworks.py").read_text().replace("rows(host,", "rows(0,")
    real.launch(script, command=["train.py", framework], **ISLANDS)

    job = real.outcome()

    assert job["state"] == "succeeded", job
    assert all(island["share"] for island in job["islands"].values())


def test_a_script_without_an_optimizer_is_told_that_nothing_was_shared(pair):
    pair.launch(
        "import os; print('island', *(os.environ[f'WIRETRAIN_ISLAND{s}'] for s in ('', 'S')))", **ISLANDS
    )

    assert "job_islands did nothing" in pair.outcome()["detail"]
    assert ("island 0 2" in pair.a.log, "island 1 2" in pair.b.log) == (True, True)
