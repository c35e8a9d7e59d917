"""DiLoCo on forked ranks with Gloo, against a reference in one process that rounds nothing."""

import copy
import math
import os
import sys
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from examples import gpt
from wiretrain_torch import DiLoCo
from wiretrain_torch.diloco import layout

from .test_checkpoint import DEADLINE, FORK, World
from .test_examples import before_call, digests, read_metrics

STEPS = 26
OUTER = {"every": 4, "outer_lr": 0.8, "outer_momentum": 0.7, "warmup": 8}


@pytest.fixture(autouse=True)
def _dynamo_is_imported():
    with mock.patch.object(sys, "intern", lambda string, /: string):  # See test_examples.Job.
        __import__("torch._dynamo")


def on_hosts(hosts, folder, function):
    """One rank for each letter, which names its host."""

    def placed(rank):
        os.environ["GROUP_RANK"] = str(ord(hosts[rank]))
        function(rank)

    return World(placed, [folder / host for host in hosts])


def gather(hosts, folder, function):
    def saving(rank):
        dist.init_process_group("gloo")
        torch.save(function(rank), folder / f"{rank}.pt")
        dist.destroy_process_group()

    with on_hosts(hosts, folder, saving) as world:
        world.succeed()
    return [torch.load(folder / f"{rank}.pt") for rank in range(len(hosts))]


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(30, 120), nn.Tanh(), nn.Linear(120, 1))


def loss_of(model, step, rank):
    inputs = torch.randn(16, 30, generator=torch.Generator().manual_seed(100 * step + rank))
    return (model(inputs) - inputs[:, :1].sin() - rank).square().mean()


def flat(model):
    return parameters_to_vector(model.parameters()).detach()


class Plain(nn.Module):
    """It has no hidden matrix, whose polar factor would magnify the rounding."""

    def __init__(self, seed=0):
        super().__init__()
        self.tensors = nn.ParameterList(new_model(seed).parameters())

    def forward(self, inputs):
        first, bias, *last = self.tensors
        return F.linear(F.linear(inputs, first, bias).tanh(), *last)


def parts_of(model, lanes):
    """For each part, the ranges of the flat weights that are stretched each by itself."""
    tensors, parts = list(model.parameters()), {}
    for piece in layout.pack(tensors, (), layout.PARTS * lanes):
        for (shape, *_), _, members in piece.stacks:
            for index, row in members:
                start = sum(each.numel() for each in tensors[:index]) + row * math.prod(shape[1:])
                parts.setdefault(piece.number % layout.PARTS, []).append(
                    slice(start, start + math.prod(shape))
                )
    return [parts[part] for part in sorted(parts)]


def reference(hosts, overlap):
    """Each host's weights before finish(), and the weights after it."""
    ranks = {host: [rank for rank, name in enumerate(hosts) if name == host] for host in hosts}
    models, shares = (
        {host: Plain() for host in ranks},
        torch.tensor([len(each) / len(hosts) for each in ranks.values()]),
    )
    parts, shared, pending = parts_of(Plain(), max(map(len, ranks.values()))), flat(Plain()), []
    velocity = torch.zeros_like(shared)

    def now():
        return torch.stack([flat(model) for model in models.values()])

    def land(began, spans, then):
        weights = now()
        for span in spans:
            moves = then[:, span] - shared[span]
            change, lengths = shares @ moves, shares * moves.norm(dim=1)
            if began > OUTER["warmup"]:
                change *= lengths.sum() / max(change.norm(), lengths.norm())
                velocity[span] = OUTER["outer_momentum"] * velocity[span] + change
                change = OUTER["outer_lr"] * (change + OUTER["outer_momentum"] * velocity[span])
            shared[span] += change
            weights[:, span] += shared[span] - then[:, span]
        for own, model in zip(weights, models.values(), strict=True):
            vector_to_parameters(own, model.parameters())

    for step in range(1, STEPS + 1):
        for host, model in models.items():
            (sum(loss_of(model, step, rank) for rank in ranks[host]) / len(ranks[host])).backward()
            torch.optim.SGD(model.parameters(), lr=0.01).step()
            model.zero_grad()
        turns = range(*(n * len(parts) // OUTER["every"] for n in (step - 1, step)))
        pending += [(step, parts[turn % len(parts)], now()) for turn in turns]
        while pending and pending[0][0] + overlap <= step:
            land(*pending.pop(0))
    before = dict(zip(models, now(), strict=True))
    for each in pending:
        land(*each)
    return before, shares @ now()


@pytest.mark.parametrize(("hosts", "overlap"), [("ab", 0), ("aab", 1), ("abcb", 3), ("aa", 2)])
def test_it_takes_the_steps_of_the_reference(tmp_path, hosts, overlap):
    def train(rank):
        model = DiLoCo(Plain(seed=rank), overlap=overlap, **OUTER)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(1, STEPS + 1):
            loss_of(model, step, rank).backward()
            optimizer.step()
            optimizer.zero_grad()
            model.step()
        before = flat(model)
        model.finish()
        return before, flat(model)

    results = gather(hosts, tmp_path, train)

    expected_before, expected = reference(hosts, overlap)
    rounding = 0.01 * (expected - flat(new_model())).abs().max()
    for host, (before, after) in zip(hosts, results, strict=True):
        torch.testing.assert_close(before, expected_before[host], rtol=0, atol=rounding)
        torch.testing.assert_close(after, expected, rtol=0, atol=rounding)
        assert torch.equal(before, results[hosts.index(host)][0])
        assert torch.equal(after, results[0][1])


def test_what_rounding_leaves_out_arrives_in_the_end(tmp_path):
    """One weight moves a thousand times as far as its neighbour, which alone would round to nothing."""

    def drift(rank):
        linear = nn.Linear(2, 1, bias=False)
        model = DiLoCo(linear, every=1, warmup=1000)
        nn.init.zeros_(linear.weight)  # As a script does that loads weights after wrapping.
        for _ in range(100):
            model(torch.ones(2)).sum().backward()
            linear.weight.data += torch.tensor([1, 0.001]) if rank == 0 else 0
            model.step()
        return flat(model)

    _, received = gather("ab", tmp_path, drift)

    assert received.tolist() == [pytest.approx(50, rel=1e-4), pytest.approx(0.05, abs=0.005)]


def test_a_host_trains_on_while_its_exchange_waits_for_a_peer(tmp_path):
    ahead = FORK.Event()

    def train(rank):
        model = DiLoCo(new_model(), every=10, overlap=8)
        for step in range(1, 20):
            if (rank, step) == (1, 1):
                assert ahead.wait(DEADLINE / 2)
            loss_of(model, step, rank).backward()
            model.step()
            if (rank, step) == (0, 9):
                ahead.set()
        return step

    assert gather("ab", tmp_path, train) == [19, 19]


def test_a_silent_peer_is_waited_for_no_longer_than_the_timeout(tmp_path):
    def train(rank):
        model = DiLoCo(new_model(), every=1, timeout=timedelta(seconds=5))
        if rank == 0:
            loss_of(model, 0, rank).backward()
            with pytest.raises(RuntimeError, match="Timed out"):
                model.step()
        dist.barrier()

    gather("ab", tmp_path, train)


def test_the_state_carries_the_outer_optimizer_to_another_number_of_hosts(tmp_path):
    def train(rank, state=None):
        model = DiLoCo(new_model(), overlap=0, **OUTER)
        if state:
            model.load_state_dict(state)
        states = []
        for _ in range(2 - bool(state)):
            for step in range(14):
                loss_of(model, step, 0).backward()
                torch.optim.SGD(model.parameters(), lr=0.01).step()
                model.zero_grad()
                model.step()
            states.append(copy.deepcopy(model.state_dict()))
        return states

    (halfway, whole), *_ = gather("abc", tmp_path, train)
    (resumed,), _ = gather("ab", tmp_path, lambda rank: train(rank, halfway))

    assert halfway["_extra_state"]["velocity"].abs().max() > 0.01
    torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-3)


def test_the_state_of_release_0_4_0_opens_whole(tmp_path):
    count = len(flat(new_model()))
    stored = {"steps": 160, "shared": torch.randn(count), "velocity": torch.randn(count)}

    def train(rank):
        model = DiLoCo(new_model(), every=1, outer_lr=1, outer_momentum=0.5)
        vector_to_parameters(stored["shared"].clone(), model.parameters())
        model.set_extra_state(stored)
        saved = model.state_dict()["_extra_state"]
        model.step()
        return saved, flat(model)

    for saved, weights in gather("aab", tmp_path, train):
        torch.testing.assert_close({key: saved[key] for key in stored}, stored, rtol=0, atol=0)
        torch.testing.assert_close(weights, stored["shared"] - 0.25 * stored["velocity"])


def test_a_layer_that_is_unfrozen_later_is_shared_and_saved_too(tmp_path):
    def frozen():
        (module := new_model())[0].requires_grad_(False)
        return DiLoCo(module, every=2)

    def train(rank):
        model, resumed = frozen(), frozen()
        for step in range(20):
            model.module[0].requires_grad_(step >= 5)
            loss_of(model, step, rank).backward()
            torch.optim.SGD(model.parameters(), lr=0.01).step()
            model.zero_grad()
            model.step()
        resumed.load_state_dict(model.state_dict())
        return resumed.state_dict()["_extra_state"]["shared"]

    first, second = gather("ab", tmp_path, train)

    assert torch.equal(first, second)
    assert (first - flat(new_model()))[:3600].norm() > 0.01


@pytest.mark.parametrize(
    "arguments", [{"every": 0}, {"every": 5, "overlap": 5}, {"outer_momentum": 1}, {"bits": 3}]
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        DiLoCo(new_model(), **arguments)


def test_it_refuses_to_be_wrapped_again_as_the_frameworks_do(tmp_path):
    def train(rank):
        model = nn.parallel.DistributedDataParallel(DiLoCo(new_model()))
        with pytest.raises(RuntimeError, match="set job_compression=diloco"):
            loss_of(model, 0, rank)

    gather("ab", tmp_path, train)


def test_the_example_saves_in_mid_exchange_and_resumes_on_fewer_hosts(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gpt", gpt)
    from examples import gpt_diloco

    arrived = FORK.Semaphore(0)

    def train(rank, *, stall):
        def arrive():
            arrived.release()
            if rank == 2:
                threading.Event().wait()

        sys.argv = ["gpt_diloco.py", f"--data={gpt.__file__}", "--width=16", "--context=8", "--steps=40"]
        sys.argv += ["--every=8", "--overlap=4", "--warmup=8", "--eval-interval=10", "--log-interval=10"]
        if stall:
            before_call("draw_batch", 18, arrive)
        gpt_diloco.main()

    with on_hosts("abc", tmp_path, lambda rank: train(rank, stall=True)) as world:
        assert all(arrived.acquire(timeout=DEADLINE) for _ in "abc")
        assert world.terminate(0, 1) == [143, 143]
    with on_hosts("ba", tmp_path, lambda rank: train(rank, stall=False)) as world:
        world.succeed()

    assert any(f"resumed from step {step}\n" in world.output(0) for step in (17, 18, 19, 20))
    assert len(set(digests(world.output(0) + world.output(1)).values())) == 1
    first, *_, last = read_metrics(tmp_path / "b")
    assert (first["step"], last["step"]) == (10, 40)
    assert last["val_loss"] < first["val_loss"] - 0.5
