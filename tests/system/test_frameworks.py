"""job_compression under real supervisors, with the frameworks that people use."""

import re

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import ranks

from ..unit.factories import settings
from .pair import PROGRAMS, supervised

SCRIPT = (PROGRAMS / "frameworks.py").read_text()
FSDP = """
    import torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    dist.init_process_group("gloo")
    model = fully_shard(torch.nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (2,)))
    model(torch.ones(4)).sum().backward()
    dist.destroy_process_group()
"""
LEAVES = """
    import os, sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(60):
        model(torch.randn(64)).square().mean().backward()
        optimizer.step()
        if (step, dist.get_rank(), os.environ["WIRETRAIN_ATTEMPT"]) == (30, 1, "1"):
            sys.exit(int(sys.argv[1]))
"""
# Accelerate shards only on a GPU. This stands in for one by switching its FSDP2 on, which is real from there.
AS_ON_A_GPU = """
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState

def initialise(state, *arguments, __init__=AcceleratorState.__init__, **options):
    is_new = not state._shared_state
    __init__(state, *arguments, **options)
    if is_new:
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="FULL_STATE_DICT"
        )

AcceleratorState.__init__ = initialise
"""
pytestmark = pytest.mark.long


@pytest.fixture
def real(tmp_path):
    with supervised(tmp_path, real_torch=True) as pair:
        yield pair


def diloco(**variables):
    return ranks.compression(settings(job_compression="diloco", **variables))


def known(pair):
    return int(re.findall(r"knows (\d+)", pair.a.log)[0])


@pytest.mark.parametrize("framework", ["trainer", "lora", "accelerate", "lightning"])
def test_rank_0_learns_what_only_the_other_host_has_seen(real, framework):
    real.launch(SCRIPT, command=["train.py", framework], env=diloco(job_diloco_every=4))

    job = real.outcome()

    assert job["state"] == "succeeded", job
    # This loop of Accelerate's does not say when it ends.
    end = "last [45] of the other hosts'" if framework == "accelerate" else "merged their weights after all"
    assert re.search(f"every 4 steps.* was computing.* {end} 150 steps", job["notes"][0])
    assert known(real) >= 14


@pytest.mark.parametrize("framework", ["trainer", "accelerate"])
def test_so_it_does_under_a_frameworks_fsdp2(real, framework):
    nodes = {host: node | {"procs": 1 + (host == "a")} for host, node in real.plan.launch["nodes"].items()}
    says_mesh = "print('mesh', next(model.transformer.h.parameters()).device_mesh.mesh.tolist())"
    script = f"{AS_ON_A_GPU}{SCRIPT}\n{says_mesh}"
    real.launch(
        script,
        command=["train.py", framework],
        env=diloco(job_diloco_every=4),
        nodes=world.seat(nodes, nodes),
    )

    job = real.outcome()

    assert job["state"] == "succeeded", job
    assert ("mesh [0, 1]" in real.a.log, "mesh [2]" in real.b.log) == (True, True)
    assert known(real) >= 14


def test_without_an_exchange_it_does_not_and_the_job_fails(real):
    real.launch(SCRIPT, command=["train.py", "accelerate"], env=diloco(job_diloco_every=10000))

    job = real.outcome()

    assert (job["state"], job["attempt"]) == ("failed", 1)
    assert "lower job_diloco_every" in job["detail"]
    assert known(real) <= 4


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_where_the_end_can_be_seen_even_a_job_without_a_round_ends_with_one_model(real, framework):
    script = f"{SCRIPT}\nprint('ends with', sum(each.sum().item() for each in model.parameters()))"
    real.launch(script, command=["train.py", framework], env=diloco(job_diloco_every=10000))

    assert real.outcome()["state"] == "succeeded"
    first, second = re.findall("ends with (.*)", real.a.log + real.b.log)
    assert first == second


def test_a_host_that_stops_alone_ends_the_job_and_one_that_exits_with_an_error_restarts_it(real):
    real.launch(LEAVES, command=["train.py", "0"], env=diloco(), max_restarts=3)
    job = real.outcome()
    assert (job["state"], job["attempt"]) == ("failed", 1)
    assert "rank 1 has ended after step 30" in job["detail"]

    real.launch(LEAVES, command=["train.py", "1"], env=diloco(), max_restarts=3)
    job = real.outcome()
    assert (job["state"], job["restarts"][0]["cause"]) == ("succeeded", "b: rank 1 exited with status 1")


def test_a_trainers_checkpoint_resumes_on_one_host_and_on_two(real):
    alone = {"a": real.plan.launch["nodes"]["a"]}
    for steps, more in ((50, {}), (100, {"nodes": alone}), (150, {})):
        env = {**diloco(), "STEPS": str(steps)}
        real.launch(SCRIPT, command=["train.py", "trainer"], env=env, checkpoint_dir="/job/src/out", **more)
        assert real.outcome()["state"] == "succeeded"
        assert f"resumes from {f'out/checkpoint-{steps - 50}' if steps > 50 else None}" in real.a.log

    assert "A step takes" in real.a.log


def test_with_fsdp_the_summary_says_that_no_gradient_was_compressed(real):
    real.launch(FSDP, env=ranks.compression(settings(job_compression="fp16")))

    assert real.outcome()["notes"][0].startswith("job_compression did nothing")
