"""job_compression=diloco on forked ranks with Gloo, in loops that know nothing of it."""

import copy
import io
import math
import os
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from functools import cache, partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import ranks
from wiretrain_node.patches import endings, table
from wiretrain_torch.diloco import rounds, rule
from wiretrain_torch.diloco.shards import whole

from ..unit.factories import settings
from .test_diloco import _dynamo_is_imported, flat, gather, loss_of, new_model  # noqa: F401

NEW_GROUP = dist.distributed_c10d._new_process_group_helper


@cache
def patch():
    table.apply({table.DILOCO, table.SHARDS, table.ONE_MODEL, table.BARRIERS})


def wrapped(module, **variables):
    os.environ.update(ranks.compression(settings(job_compression="diloco", **variables)))
    patch()
    return DistributedDataParallel(module)


def sharded(module, **variables):
    from torch.distributed.fsdp._fully_shard import (
        _fully_shard,
    )  # The other names were bound before the patch.

    os.environ.update(ranks.compression(settings(job_compression="diloco", **variables)))
    patch()
    _fully_shard.fully_shard(module[0], reshard_after_forward=False)
    return _fully_shard.fully_shard(module)


def rounds_of(model):
    return sys.modules["wiretrain_node.patches.diloco_model"].MODELS[model].rounds


def run(model, rank, steps, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        loss_of(model, step, rank).backward()
        optimizer.step()
        optimizer.zero_grad()


class Tally(nn.Module):
    """Each step of each rank moves a row of its own, so the weights show whose work they hold."""

    def __init__(self, ranks, steps):
        super().__init__()
        self.marks = nn.Parameter(torch.zeros(1024, ranks, steps))

    def forward(self, rank, step):
        return -self.marks[:, rank, step].sum()


@pytest.mark.parametrize(("hosts", "every", "bits"), [("ab", 16, 8), ("aab", 3, 4), ("abcb", 12, 2)])
def test_a_save_on_rank_0_holds_all_hosts_work_up_to_the_bound(tmp_path, hosts, every, bits):
    steps = 120

    def train(rank):
        rounds.rule_for = lambda *_: rule.MEAN  # So that each step's mark has a known size.
        model = wrapped(Tally(len(hosts), steps), job_diloco_every=every, job_diloco_bits=bits)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for step in range(steps):
            model(rank, step).backward()
            optimizer.step()
            optimizer.zero_grad()
            if rank == 0 and step % 7 == 0:
                torch.save(model.state_dict(), io.BytesIO())
                with torch.no_grad():
                    model(0, 0)
        return model.state_dict()

    saved = gather(hosts, tmp_path, train)

    assert list(saved[0]) == ["module.marks"]
    bound = every + -(-every // 8)
    marks = saved[0]["module.marks"] * len(hosts)  # DDP would give 1 everywhere.
    if bits > 2:
        assert (marks[:, :, : steps - bound] - 1).abs().max() < 0.01 * 4 ** (8 // bits - 1)
    shares = marks[:, :, : steps - 3 * bound].mean(dim=(0, 2)).tolist()
    assert shares == pytest.approx(
        [1] * len(hosts), 0.05 if bits > 2 else 0.15
    )  # Two bits send spikes slowly.
    assert marks[:, hosts.index("b"), -1].abs().mean() < 0.2  # So the hosts did train apart.
    for host, state in zip(hosts, saved, strict=True):
        assert torch.equal(state["module.marks"], saved[hosts.index(host)]["module.marks"])


def counting_steps():
    counted, step = [], rounds.Rounds.step
    rounds.Rounds.step = lambda self: (counted.append(self), step(self))
    return counted


def test_accumulation_two_forward_passes_and_a_skipped_step_keep_the_hosts_in_step(tmp_path):
    def train(rank):
        model, counted = wrapped(new_model(seed=rank), job_diloco_every=2), counting_steps()
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu")
        for step in range(12):
            for part in range(3):
                with nullcontext() if part == 2 else model.no_sync(), torch.autocast("cpu"):
                    loss = loss_of(model, step, rank) + loss_of(model, step + 50, rank)
                    scaler.scale(loss * (torch.inf if (rank, step) == (1, 4) else 1)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return len(counted), scaler.get_scale(), flat(model)

    (steps, scale, weights), (other_steps, other_scale, others) = gather("ab", tmp_path, train)

    assert (steps, other_steps) == (11, 11)
    assert scale > other_scale
    assert (weights - others).norm() < 0.5 * (weights - flat(new_model())).norm()


def test_auto_hides_a_slow_link_and_all_workers_agree(tmp_path):
    def train(rank):
        exchange = rounds.Rounds._exchange

        def slow(self, lane, report, *others):  # With stand-ins for the clocks.
            self._links[lane] = 0.5 + rank % 2, 0.5 if rank == 2 else 9  # The others wait for rank 2.
            return exchange(self, lane, report._replace(step=0.25 * (1 + rank), work=0), *others)

        rounds.Rounds._exchange = slow
        run(model := wrapped(new_model()), rank, 90)
        return rounds_of(model).schedule.every

    assert gather("aab", tmp_path, train) == [math.ceil(1.2 * 8 * 2 / 0.75)] * 3


@pytest.mark.parametrize("loads_at", [0, 1, 220])
def test_weights_that_the_script_loads_are_kept_as_they_are(tmp_path, loads_at):
    """Before the first pass, after one that trained nothing, and once the outer momentum is on."""

    def train(rank):
        model = wrapped(new_model(), job_diloco_every=4, job_diloco_bits=2)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        for step in range(loads_at + 40):
            if step == loads_at:
                model.module.load_state_dict(new_model(seed=7).state_dict())
            loss_of(model, step, rank).backward()
            if step:
                optimizer.step()
            optimizer.zero_grad()
        return flat(model)

    loaded = flat(new_model(seed=7))
    for weights in gather("ab", tmp_path, train):
        assert (weights - loaded).norm() < 0.02 * loaded.norm()


class Own(nn.Sequential):
    def forward(self, inputs):  # torch.compile passes over its own modules.
        return self[2](self[1](self[0](inputs)))


def test_a_compiled_model_trains_and_can_be_copied_and_saved_whole(tmp_path):
    def train(rank):
        torch._dynamo.utils.counters.clear()  # The fork inherits those of earlier tests.
        ddp, counted = wrapped(Own(*new_model()), job_diloco_every=4), counting_steps()
        model, optimizer = torch.compile(ddp, backend="aot_eager"), torch.optim.SGD(ddp.parameters(), lr=0.01)
        for step in range(20):
            loss_of(model, step, rank).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.save(copy.deepcopy(ddp), saved := io.BytesIO())
        assert b"wiretrain" not in saved.getvalue()
        return len(counted), torch._dynamo.utils.counters["stats"]["unique_graphs"]

    assert gather("ab", tmp_path, train) == [(19, 1)] * 2


def test_a_host_that_ends_first_does_not_cut_off_one_that_is_behind(tmp_path):
    def train(rank):
        model = wrapped(new_model(), job_diloco_every=16)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(30):
            while rank == 1 and step == 27 and not (tmp_path / "0.pt").exists():
                time.sleep(0.01)
            loss_of(model, step, rank).backward()
            optimizer.step()
        if rank == 0:
            (tmp_path / "0.pt").touch()
        return step

    assert gather("ab", tmp_path, train) == [29, 29]


@pytest.mark.parametrize("hosts", ["aabb", "aaabb"])
def test_fsdp2_takes_the_steps_of_ddp_and_each_worker_holds_only_its_share(tmp_path, hosts):
    def train(rank, wrap):
        torch.manual_seed(0)
        layers = [nn.Linear(30, 63), *(nn.Linear(63, 63) for _ in range(15)), nn.Linear(63, 1)]
        model = wrap(nn.Sequential(*layers), job_diloco_every=4)
        run(model, rank, 12)
        outer = rounds_of(model).outer
        share = sum(state.size(1) for state in outer.states.values()) / sum(
            each.size for each in outer.pieces
        )
        return share, torch.cat([whole(each).flatten() for each in model.parameters()])

    replicas, shards = (gather(hosts, tmp_path, partial(train, wrap=wrap)) for wrap in (wrapped, sharded))

    for host, (share, weights), (shards_share, shards_weights) in zip(hosts, replicas, shards, strict=True):
        assert share == shards_share < 0.75
        assert torch.equal(shards_weights, shards[hosts.index(host)][1])
        assert (shards_weights - weights).norm() < 0.1 * (replicas[0][1] - replicas[-1][1]).norm()


def test_sharded_hosts_start_alike_and_their_checkpoint_loads_whole(tmp_path):
    import torch.distributed.checkpoint as dcp

    def train(rank):
        module = new_model(seed=rank // 2)
        module[2].requires_grad_(False)
        model = sharded(module, job_diloco_every=4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with torch.no_grad():
            loss_of(model, 0, rank)
        loss_of(sharded(new_model().requires_grad_(False)), 0, rank)  # A teacher.
        run(model, rank, 6, optimizer)
        loss_of(model, 0, rank)  # As a GAN's other half calls it.
        endings.merge()
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "saved")
        return {name: each.full_tensor() for name, each in model.state_dict().items()}

    first, *_, last = gather("aabb", tmp_path, train)
    dcp.load(loaded := new_model(seed=5).state_dict(), checkpoint_id=tmp_path / "saved", no_dist=True)

    torch.testing.assert_close([last, dict(loaded)], [first] * 2, rtol=0, atol=0)
    assert torch.equal(first["2.weight"], new_model()[2].weight)
    assert not torch.equal(first["0.weight"], new_model()[0].weight)


@pytest.mark.parametrize(("hosts", "wrap"), [("ab", wrapped), ("aabbb", sharded)])
def test_a_distributed_checkpoint_between_two_rounds_holds_the_first_hosts_model(tmp_path, hosts, wrap):
    import torch.distributed.checkpoint as dcp

    def train(rank):
        run(model := wrap(new_model(), job_diloco_every=100), rank, 3)
        dcp.save({**model.state_dict(), f"own {rank}": torch.ones(1)}, checkpoint_id=tmp_path / "saved")
        return {name: whole(each) for name, each in model.state_dict().items()}

    first, *_, last = gather(hosts, tmp_path, train)
    loaded = {name: torch.zeros_like(each) for name, each in last.items()} | {
        f"own {len(hosts) - 1}": torch.zeros(1)
    }
    dcp.load(loaded, checkpoint_id=tmp_path / "saved", no_dist=True)

    torch.testing.assert_close(loaded, first | {f"own {len(hosts) - 1}": torch.ones(1)}, rtol=0, atol=0)


@pytest.mark.parametrize("wraps_again", [False, True])
def test_a_layer_that_is_unfrozen_later_is_shared_too(tmp_path, wraps_again):
    def train(rank):
        (module := new_model())[0].requires_grad_(False)
        run(model := wrapped(module, job_diloco_every=2), rank, 5)
        module.requires_grad_(True)
        run(wrapped(module, job_diloco_every=2) if wraps_again else model, rank, 5)
        endings.merge()
        return module[0].weight.detach()

    first, second = gather("ab", tmp_path, train)

    assert torch.equal(first, second)
    assert not torch.equal(first, new_model()[0].weight)


def test_two_models_that_share_a_parameter_are_refused(tmp_path):
    def train(rank):
        body = new_model()
        first, _ = (wrapped(nn.Sequential(body, nn.Linear(1, 1))) for _ in "ab")
        with pytest.raises(RuntimeError, match="share a parameter"):
            run(first, rank, 1)

    gather("ab", tmp_path, train)


class MasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self._own = flat_of(self.param_groups[0]["params"])

    def step(self):
        held = self.param_groups[0]["params"]
        self._own -= 0.01 * flat_of(each.grad for each in held)
        nn.utils.vector_to_parameters(self._own.clone(), held)


def flat_of(tensors):
    return nn.utils.parameters_to_vector(tensors).detach()


def test_an_optimizer_that_undoes_the_outer_steps_is_known_by_that(tmp_path):
    def train(rank):
        model = wrapped(new_model(), job_diloco_every=8)
        with pytest.raises(RuntimeError, match="takes back what DiLoCo has brought"):
            run(model, rank, 60, MasterWeights(model.parameters()))
        dist.barrier()

    gather("ab", tmp_path, train)


@pytest.mark.parametrize(("leave", "doing"), [("barrier", "waits at a barrier"), ("exit", "has ended")])
def test_a_host_that_leaves_its_loop_early_is_named(tmp_path, leave, doing):
    def train(rank):
        model, rounds.GRACE_SECONDS = wrapped(new_model(), job_diloco_every=8), 0
        if rank == 0:
            with pytest.raises(
                RuntimeError, match=f"rank 0 trains on after step 10, and rank 1 {doing} after step 9"
            ):
                run(model, rank, 30)
        else:
            run(model, rank, 10)
            if leave == "barrier":
                return dist.distributed_c10d.barrier()
            rounds_of(model).close()
        return dist.group.WORLD.barrier().wait()

    gather("ab", tmp_path, train)


def test_the_groups_have_the_scripts_timeout_and_no_rank_waits_in_one_that_it_is_not_in(tmp_path):
    """With a device_id, torch has ranks outside a new group wait in NCCL's split, which Gloo never calls."""

    def train(rank):
        dist.distributed_c10d._set_pg_timeout(timedelta(hours=3))
        with mock.patch.object(
            dist.distributed_c10d, "_new_process_group_helper", wraps=NEW_GROUP
        ) as new_group:
            model = wrapped(new_model(), job_diloco_every=2)
        run(model, rank, 4)
        engine = rounds_of(model)
        groups = [
            model.process_group._get_backend(torch.device("cpu")),
            *(each._group for each in engine._lanes.values()),
        ]
        return [call.args[2] for call in new_group.call_args_list], {
            g.options._timeout.seconds for g in groups
        }

    assert gather("aabb", tmp_path, train) == [([[0, 1], [2, 3]], {3 * 3600})] * 4


def test_a_step_inside_a_cuda_graph_is_refused(tmp_path):
    def train(rank):
        model = wrapped(new_model())
        torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True  # Stand-ins.
        with pytest.raises(RuntimeError, match="inside a CUDA graph"):
            run(model, rank, 1)

    gather("ab", tmp_path, train)


def zero(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1).step()


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (zero, "ZeroRedundancyOptimizer"),
        (lambda model: model.join(), "join"),
        (lambda model: model.register_comm_hook(None, print), "hook"),
    ],
)
def test_what_would_undo_or_bypass_the_outer_step_is_refused(tmp_path, use, named):
    def train(rank):
        with pytest.raises(RuntimeError, match=f"job_compression=diloco does not work with .*{named}"):
            use(wrapped(new_model()))
        dist.barrier()

    gather("ab", tmp_path, train)


def test_an_untested_torch_and_unlike_models_are_refused(tmp_path):
    def train(rank):
        with pytest.raises(RuntimeError, match="rank 1 has other shapes"):
            wrapped(nn.Linear(2, 2 + rank))
        torch.__version__ = "2.5.1"
        with pytest.raises(RuntimeError, match=r"needs a torch from 2\.6 to 2\.14, not 2\.5\.1"):
            DistributedDataParallel(new_model())

    gather("ab", tmp_path, train)
