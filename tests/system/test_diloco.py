"""DiLoCo on forked ranks with Gloo, against a reference in one process that rounds nothing."""

import copy
import os
import sys
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from examples import gpt
from wiretrain_torch import DiLoCo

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


def reference(hosts, overlap):
    """Each host's weights before finish(), and the weights after it."""
    ranks = {host: [rank for rank, name in enumerate(hosts) if name == host] for host in hosts}
    models = {host: new_model() for host in ranks}
    shared = nn.Parameter(flat(new_model()))
    outer = torch.optim.SGD([shared], lr=OUTER["outer_lr"], momentum=OUTER["outer_momentum"], nesterov=True)
    pending = None

    def mean(weights):
        return sum(weights[host] for host in hosts) / len(hosts)

    def now():
        return {host: flat(model) for host, model in models.items()}

    def land(began, then):
        if began <= OUTER["warmup"]:
            shared.data = mean(then)
        else:
            shared.grad = shared.data - mean(then)
            outer.step()
        for host, model in models.items():
            vector_to_parameters(shared.data + (flat(model) - then[host]) / 2, model.parameters())

    for step in range(1, STEPS + 1):
        for host, model in models.items():
            (sum(loss_of(model, step, rank) for rank in ranks[host]) / len(ranks[host])).backward()
            torch.optim.SGD(model.parameters(), lr=0.01).step()
            model.zero_grad()
        if step % OUTER["every"] == 0:
            pending = step, now()
        if pending and step == pending[0] + overlap:
            pending = land(*pending)
    before = now()
    if pending:
        land(*pending)
    return before, mean(now())


@pytest.mark.parametrize(("hosts", "overlap"), [("ab", 0), ("aab", 1), ("abcb", 3), ("aa", 2)])
def test_it_takes_the_steps_of_the_reference(tmp_path, hosts, overlap):
    def train(rank):
        model = DiLoCo(new_model(seed=rank), overlap=overlap, **OUTER)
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
            if (rank, step) == (0, 13):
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
