"""job_compression: on forked ranks with Gloo, and through the shim."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import ranks
from wiretrain_node.patches import table
from wiretrain_torch import DiLoCo

from ..unit.factories import fleet, settings
from ..unit.test_planner_launch import planned
from .test_diloco import _dynamo_is_imported, gather, loss_of  # noqa: F401


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(30, 200), nn.Tanh(), nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 1))


def gradients(folder, method, *, steps=1, wrap=DistributedDataParallel, prepare=lambda model: None):
    """Of the middle layer after the last step. They must be the same on both ranks."""

    def backward(rank):
        os.environ.update(ranks.compression(settings(job_compression=method, job_powersgd_start=2)))
        table.apply({table.COMPRESSION})
        model = wrap(new_model(), bucket_cap_mb=0.01)  # PowerSGD hangs on Gloo only with several buckets.
        prepare(model)
        for _ in range(steps):
            model.zero_grad()
            loss_of(model, 0, rank).backward()
        return model.module[2].weight.grad

    first, second = gather("aa", folder, backward)
    assert torch.equal(first, second)
    return first


@pytest.fixture(scope="module")
def exact():
    model = new_model()
    ((loss_of(model, 0, 0) + loss_of(model, 0, 1)) / 2).backward()
    return model[2].weight.grad


@pytest.mark.parametrize(("method", "kind"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_gradients_arrive_in_16_bits_and_the_model_can_still_be_copied(tmp_path, exact, method, kind):
    found = gradients(tmp_path, method, prepare=copy.deepcopy)

    assert torch.equal(found, found.to(kind).float())
    assert (found - exact).norm() < 0.01 * exact.norm()


def test_powersgd_leaves_each_rank_its_own_random_numbers_on_the_gpu(tmp_path):
    def draw(rank):
        os.environ.update(ranks.compression(settings(job_compression="powersgd", job_powersgd_start=2)))
        table.apply({table.COMPRESSION})
        model, stand_in_gpu = DistributedDataParallel(new_model()), torch.Generator().manual_seed(rank)
        torch.cuda.is_initialized, torch.cuda.current_device = lambda: True, lambda: 0
        torch.cuda.manual_seed_all = stand_in_gpu.manual_seed
        torch.cuda.get_rng_state = lambda _: stand_in_gpu.get_state()
        torch.cuda.set_rng_state = lambda state, _: stand_in_gpu.set_state(state)
        for _ in range(4):
            loss_of(model, 0, rank).backward()
        return stand_in_gpu.initial_seed()

    assert gather("aa", tmp_path, draw) == [0, 1]


def test_powersgd_sends_a_low_rank_from_its_start_on(tmp_path, exact):
    torch.testing.assert_close(gradients(tmp_path, "powersgd", steps=2), exact)

    found = gradients(tmp_path, "powersgd", steps=30)

    assert torch.linalg.matrix_rank(found) == 4 < torch.linalg.matrix_rank(exact)
    assert (found - exact).norm() < 0.5 * exact.norm()


def own_hook(model):
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    with pytest.raises(RuntimeError, match="once"):
        model.register_comm_hook(None, default_hooks.allreduce_hook)


def late_hook(model):
    loss_of(model, 0, 0).backward()
    model.register_comm_hook(None, default_hooks.allreduce_hook)


def builtin_hook(model):
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)


@pytest.mark.parametrize(
    "own", [{"prepare": own_hook}, {"prepare": late_hook}, {"prepare": builtin_hook}, {"wrap": DiLoCo}]
)
def test_a_model_with_its_own_way_is_left_alone(tmp_path, exact, own):
    torch.testing.assert_close(gradients(tmp_path, "bf16", **own), exact)


@pytest.mark.parametrize("method", ["fp16", "powersgd"])
def test_sparse_and_zero_gradients_pass(tmp_path, method):
    def backward(rank):
        os.environ.update(ranks.compression(settings(job_compression=method, job_powersgd_start=2)))
        table.apply({table.COMPRESSION})
        model = DistributedDataParallel(nn.Sequential(nn.Embedding(4, 64, sparse=True), nn.Linear(64, 64)))
        for _ in range(5):
            model.zero_grad()
            (0 * model(torch.tensor([rank]))).sum().backward()
        return torch.cat([parameter.grad.to_dense().flatten() for parameter in model.parameters()])

    assert not gather("ab", tmp_path, backward)[0].any()


class Awkward(nn.Module):
    """It has a scalar, and its last bucket is sparse."""

    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(32, 64, sparse=True), nn.Linear(64, 64)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, rank):
        return (self.layer(self.table(torch.arange(16) + 16 * rank)).square() * self.scale).mean()


def test_powersgd_takes_any_parameter_and_recovers_from_an_overflow(tmp_path):
    def backward(rank):
        os.environ.update(ranks.compression(settings(job_compression="powersgd", job_powersgd_start=2)))
        table.apply({table.COMPRESSION})
        model, found = DistributedDataParallel(Awkward()), []
        for step in range(6):
            model.zero_grad()
            (model(rank) * (torch.inf if (step, rank) == (4, 1) else 1)).backward()
            found.append(model.module.layer.weight.grad.clone())
        return found[-2:]

    (overflowed, after), (_, on_the_other) = gather("ab", tmp_path, backward)

    assert not overflowed.isfinite().any()
    assert torch.equal(after, on_the_other)
    assert torch.linalg.matrix_rank(after) == 4


def test_compression_makes_another_job_and_none_keeps_the_released_identity():
    choices = [{}, {"job_compression": "fp16"}, {"job_compression": "powersgd"}]
    choices.append({"job_compression": "powersgd", "job_powersgd_rank": 8})

    identities = [planned(fleet(**choice))["identity"] for choice in choices]

    assert len(set(identities)) == len(choices)
    assert identities[0] == "15c9b588b03431dbc879265e907a848034e414c53cc57779ae8a1d2636bb93f6"
