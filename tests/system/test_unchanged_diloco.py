"""job_compression=diloco on forked ranks with Gloo, in loops that know nothing of it."""

import copy
import io
import os
import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import ranks
from wiretrain_node.patches import table
from wiretrain_torch import rounds

from ..unit.factories import settings
from .test_diloco import _dynamo_is_imported, flat, gather, loss_of, new_model  # noqa: F401


def wrapped(module, **variables):
    os.environ.update(ranks.compression(settings(job_compression="diloco", **variables)))
    table.apply({table.DILOCO})
    return DistributedDataParallel(module)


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


def test_auto_hides_a_slow_link_and_the_hosts_agree(tmp_path):
    def train(rank):
        mean = rounds.Exchange._mean
        slow = lambda *arguments: mean(*arguments)._replace(seconds=1 + rank)  # noqa: E731
        rounds.Exchange._mean, rounds.median = slow, lambda _: 0.25 * (1 + rank)  # Stand-ins for the clocks.
        model, counted = wrapped(new_model()), counting_steps()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(60):
            loss_of(model, step, rank).backward()
            optimizer.step()
        return counted[0].schedule.every, counted[0].schedule.parts

    assert gather("ab", tmp_path, train) == [(10, 4)] * 2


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


def zero(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1).step()


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (zero, "ZeroRedundancyOptimizer"),
        (lambda model: torch.optim.SGD([p.detach().clone() for p in model.parameters()]).step(), "copies"),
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
