"""job_compression under real supervisors, with the frameworks that people use."""

import re

import pytest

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
    assert re.search(
        r"every 4 steps.* was computing.* last [45] of the other hosts' 150 steps", job["notes"][0]
    )
    assert known(real) >= 14


def test_without_an_exchange_it_does_not_and_is_warned(real):
    real.launch(SCRIPT, command=["train.py", "accelerate"], env=diloco(job_diloco_every=10000))

    assert "lower job_diloco_every" in real.outcome()["warning"]
    assert known(real) <= 4


def test_a_trainers_checkpoint_resumes_on_one_host_and_on_two(real):
    alone = {"a": real.plan.launch["nodes"]["a"]}
    for steps, more in ((50, {}), (100, {"nodes": alone}), (150, {})):
        env = {**diloco(), "STEPS": str(steps)}
        real.launch(SCRIPT, command=["train.py", "trainer"], env=env, checkpoint_dir="/job/src/out", **more)
        assert real.outcome()["state"] == "succeeded"
        assert f"resumes from {f'out/checkpoint-{steps - 50}' if steps > 50 else None}" in real.a.log

    assert "A step takes" in real.a.log


@pytest.mark.parametrize("method", ["fp16", "diloco"])
def test_with_fsdp_the_summary_says_that_nothing_was_done(real, method):
    real.launch(FSDP, env=ranks.compression(settings(job_compression=method)))

    assert real.outcome()["notes"][0].startswith("job_compression did nothing")
