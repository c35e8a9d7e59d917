"""The bundled examples, under a real torchrun or as forked ranks, on loopback."""

import io
import itertools
import json
import math
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

from examples import gpt
from wiretrain_torch import sigterm

from .test_checkpoint import DEADLINE, FORK, World

EXAMPLES = Path(gpt.__file__).parent
TWO_RANKS = [
    *("-m", "torch.distributed.run", "--nproc_per_node=2", "--local_addr=127.0.0.1"),
    *("--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0"),
]


def python(*args, cwd, **env):
    env = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "OMP_NUM_THREADS": "1",
        **env,
    }
    result = subprocess.run(
        [sys.executable, *args], cwd=cwd, env=env, capture_output=True, text=True, timeout=180, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def digests(stdout):
    return dict(re.findall(r"^rank (\d+) weights sha256 ([0-9a-f]{64})$", stdout, re.MULTILINE))


def read_metrics(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def test_minimal_converges_to_the_same_weights_on_both_ranks(tmp_path):
    stdout = python(*TWO_RANKS, EXAMPLES / "minimal.py", cwd=tmp_path)

    losses = [float(loss) for loss in re.findall(r"loss (\S+)", stdout)]
    assert losses[-1] < losses[0] / 1000
    saved = gpt.fingerprint(torch.load(tmp_path / "output/model.pt", weights_only=True))
    assert digests(stdout) == {"0": saved, "1": saved}


def test_gpt_learns_on_two_ranks_and_saves_what_it_learnt(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 999}\n')
    flags = ["--steps=25", "--eval-interval=20", "--log-interval=10"]
    stdout = python(*TWO_RANKS, EXAMPLES / "gpt.py", *flags, cwd=tmp_path, WIRETRAIN_OUTPUT_DIR=str(tmp_path))

    records = read_metrics(tmp_path)
    assert [record["step"] for record in records] == [0, 10, 20, 25]
    assert records[1].keys() == {"step", "seconds", "loss", "tokens_per_second"}
    assert records[1]["tokens_per_second"] * records[1]["seconds"] == pytest.approx(2 * 10 * 8 * 64, rel=0.05)
    first, middle, last = (record["val_loss"] for record in records if "val_loss" in record)
    assert first == pytest.approx(math.log(256), abs=0.3)
    assert last < middle < first - 1.5

    checkpoint = torch.load(tmp_path / "model.pt", weights_only=True)
    gpt.GPT(**checkpoint["config"]).load_state_dict(checkpoint["model"])
    saved = gpt.fingerprint(checkpoint["model"])
    assert digests(stdout) == {"0": saved, "1": saved}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoints", "metrics.jsonl", "model.pt"]


def test_gpt_trains_alone_on_the_smallest_file_and_without_numpy(tmp_path):
    (tmp_path / "data").write_bytes(b"\x00\xff" * 45)
    (tmp_path / "numpy.py").write_text("raise ModuleNotFoundError('numpy')")
    flags = ["--data=data", "--context=8", "--steps=20"]
    stdout = python(EXAMPLES / "gpt.py", *flags, cwd=tmp_path, PYTHONPATH=str(tmp_path))

    assert read_metrics(tmp_path / "output")[-1]["val_loss"] < 0.5
    assert digests(stdout).keys() == {"0"}


class Job:
    """A tiny GPT on forked ranks, each of them a node with an output folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.data = folder / "data"
        self.data.write_bytes(Path(json.__file__).read_bytes())
        # Done by the first optimizer, this import would cost each rank seconds.
        # It needs sys.intern to be a function, which Ansible, in this same process, has replaced.
        with mock.patch.object(sys, "intern", lambda string, /: string):
            __import__("torch._dynamo")

    def start(self, nodes, *flags, prepare=lambda rank: None):
        def train(rank):
            sys.argv = ["gpt.py", f"--data={self.data}", "--width=16", "--context=8", "--steps=12"]
            sys.argv += ["--log-interval=2", "--eval-interval=6", "--checkpoint-interval=4", *flags]
            prepare(rank)
            gpt.main()

        return World(train, [self.folder / node for node in nodes])

    def run(self, nodes, *flags, **options):
        with self.start(nodes, *flags, **options) as world:
            world.succeed()
        output = "".join(world.output(rank) for rank in range(len(nodes)))
        assert len(digests(output)) == len(nodes)
        (digest,) = set(digests(output).values())
        return output, digest

    def curve(self, node):
        return [(record["step"], record.get("val_loss")) for record in read_metrics(self.folder / node)]


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def before_call(name, number, action):
    """Have a function of the example, in this forked rank, call `action` ahead of its nth call."""
    original, calls = getattr(gpt, name), itertools.count(1)

    def wrapper(*args, **kwargs):
        if next(calls) == number:
            action()
        return original(*args, **kwargs)

    setattr(gpt, name, wrapper)


def test_gpt_stopped_in_three_ways_ends_as_if_it_never_had_been(job, monkeypatch):
    """On three ranks, as the order of a sum of two does not matter."""
    monkeypatch.setattr(sigterm, "SIGNAL_SPREAD", DEADLINE)
    _, expected = job.run("xyz")

    def start_and_stall(nodes, *, stalled, at):
        arrived = FORK.Semaphore(0)

        def prepare(rank):
            def arrive():
                arrived.release()
                if rank == stalled:
                    threading.Event().wait()

            before_call(*at, arrive)

        world = job.start(nodes, prepare=prepare)
        return world, lambda: all(arrived.acquire(timeout=DEADLINE) for _ in nodes)

    # A silent peer leaves the others inside the all-reduce of step 4.
    world, all_arrived = start_and_stall("abc", stalled=2, at=("draw_batch", 4))
    with world:
        assert all_arrived()
        assert world.terminate(0, 1) == [143, 143]
    assert "saved checkpoint 3\n" in world.output(0)

    # A peer exits first, between step 6 and its record.
    world, all_arrived = start_and_stall("abc", stalled=1, at=("validate", 1))
    with world:
        assert all_arrived()
        assert world.terminate(1) == [143]
        world.await_output(0, "cut short")
        assert world.terminate(0, 2) == [143, 143]
    assert re.findall(r"(?:resumed from step|saved checkpoint) (\d+)", world.output(0)) == ["3", "4", "6"]

    # All are killed after step 10, whose record is on disk but in no checkpoint.
    world, all_arrived = start_and_stall("abc", stalled=0, at=("draw_batch", 5))
    with world:
        assert all_arrived()
    shutil.rmtree(job.folder / "a/checkpoints")

    output, digest = job.run("abc")
    assert "resumed from step 8\n" in output
    assert digest == expected
    assert job.curve("a") == job.curve("x")


def test_gpt_resumes_at_another_world_size_on_a_new_rank_0(job):
    def stop():
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait()

    with job.start("a", prepare=lambda _: before_call("draw_batch", 8, stop)) as world:
        assert world.wait() == [143]

    output, _ = job.run("ba")
    assert "resumed from step 7\n" in output
    assert [step for step, _ in job.curve("b")] == [0, 2, 4, 6, 8, 10, 12]
    assert read_metrics(job.folder / "b")[:4] == read_metrics(job.folder / "a")


def test_gpt_keeps_runs_apart_and_restores_the_results_of_a_finished_one(job):
    _, first = job.run("a")
    records = read_metrics(job.folder / "a")

    for flag in ("--steps=3", "--seed=1", "--width=8"):
        output, digest = job.run("a", flag)
        assert "starting afresh" in output
        assert digest != first

    output, digest = job.run("a", "--checkpoint-interval=5")
    assert "already finished" in output
    assert digest == first == gpt.fingerprint(torch.load(job.folder / "a/model.pt")["model"])
    assert read_metrics(job.folder / "a") == records

    job.data.write_bytes(job.data.read_bytes().swapcase())
    assert "starting afresh" in job.run("a")[0]


def test_gpt_trains_on_while_nothing_can_be_written(job):
    def prepare(_):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        log = sys.stdout
        sys.stdout = sys.stderr = io.StringIO()  # The limit would hit the log too.

        def make_room():
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            log.write(sys.stdout.getvalue())
            sys.stdout = sys.stderr = log

        before_call("draw_batch", 1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1])))
        before_call("draw_batch", 7, make_room)

    output, _ = job.run("a", prepare=prepare)
    assert "Checkpoint 4 was not saved" in output
    assert re.findall(r"saved checkpoint (\d+)", output) == ["8", "12"]
    assert [step for step, _ in job.curve("a")] == [0, 2, 4, 6, 8, 10, 12]


def test_missing_data_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"no file .*absent\.txt"):
        gpt.load_data(tmp_path / "absent.txt", context=8)


@pytest.mark.parametrize("size", [0, 89])
def test_too_little_data_is_named_with_the_size_needed(tmp_path, size):
    (tmp_path / "data").write_bytes(bytes(size))
    with pytest.raises(SystemExit, match=rf"data holds {size} bytes.* at least 90"):
        gpt.load_data(tmp_path / "data", context=8)


def test_a_batch_depends_on_seed_step_and_rank_alone():
    def draw(seed, step, rank):
        batch = gpt.draw_batch(torch.arange(10_000), size=4, context=8, seed=seed, step=step, rank=rank)
        return tuple(batch.flatten().tolist())

    cases = [(seed, step, rank) for seed in range(3) for step in range(3) for rank in range(3)]
    batches = {case: draw(*case) for case in cases}
    assert len(set(batches.values())) == len(cases)
    assert {case: draw(*case) for case in reversed(cases)} == batches


def test_the_model_cannot_see_the_byte_it_predicts():
    model = gpt.GPT(context=4, width=8, layers=2, heads=2)
    one, other = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 200]]))

    torch.testing.assert_close(one[:-1], other[:-1])
    assert not torch.allclose(one[-1], other[-1])
