"""wiretrain_torch, with real files, signals and Gloo. Ranks are forked, as importing torch takes seconds."""

import argparse
import ctypes
import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from wiretrain_torch import Checkpoints, SaveOnSigterm, checkpoint, sigterm

DEADLINE = 120
FORK = multiprocessing.get_context("fork")
CLONE_NEWNS = 0x20000


class World:
    """One process for each output folder. Ranks with the same folder are on the same node."""

    def __init__(self, function, outputs):
        self._function, self._outputs = function, outputs
        self._folder = Path(tempfile.mkdtemp(dir=outputs[0].parent))
        self.processes = [FORK.Process(target=self._rank, args=(rank,)) for rank in range(len(outputs))]

    def __enter__(self):
        for rank, process in enumerate(self.processes):
            (self._folder / f"{rank}.log").touch()
            process.start()
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        for rank, process in enumerate(self.processes):
            process.join()
            print(f"--- rank {rank}\n{self.output(rank)}")

    def _rank(self, rank):
        sys.stdout = sys.stderr = (self._folder / f"{rank}.log").open("a", buffering=1)
        logging.root.handlers.clear()  # pytest's would swallow the warnings.
        os.environ.update(
            RANK=str(rank),
            LOCAL_RANK=str(self._outputs[:rank].count(self._outputs[rank])),
            WIRETRAIN_OUTPUT_DIR=str(self._outputs[rank]),
            GLOO_SOCKET_IFNAME=socket.if_indextoname(1),
        )
        torch.set_num_threads(1)
        torch.cuda.is_available = lambda: False
        dist.init_process_group = partial(
            dist.init_process_group,
            init_method=(self._folder / "store").as_uri(),
            rank=rank,
            world_size=len(self._outputs),
        )
        self._function(rank)

    def output(self, rank):
        return (self._folder / f"{rank}.log").read_text()

    def await_output(self, rank, text):
        deadline = time.monotonic() + DEADLINE
        while text not in self.output(rank):
            assert self.processes[rank].is_alive()
            assert time.monotonic() < deadline
            self.processes[rank].join(0.02)

    def wait(self, *ranks):
        processes = [self.processes[rank] for rank in ranks] or self.processes
        deadline = time.monotonic() + DEADLINE
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        return [process.exitcode for process in processes]

    def succeed(self):
        assert self.wait() == [0] * len(self.processes)

    def terminate(self, *ranks):
        for rank in ranks:
            self.processes[rank].terminate()
        return self.wait(*ranks)


def state(value):
    return {"weights": torch.full((10_000,), float(value))}


def loaded(checkpoints):
    step, content = checkpoints.load()
    (value,) = set(content["weights"].tolist())
    return step, value


def names(checkpoints):
    return sorted(path.name for path in checkpoints.folder.iterdir())


def file_of(checkpoints, step):
    return checkpoints.folder / f"step-{step:08d}.pt"


def flip(path, position=20_000):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def test_the_last_few_are_kept_as_files_that_torch_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("WIRETRAIN_OUTPUT_DIR", str(tmp_path))
    checkpoints = Checkpoints(keep=2)
    assert checkpoints.folder == tmp_path / "checkpoints"
    assert checkpoints.load() is None

    assert checkpoints.save(0, state(0))
    assert loaded(checkpoints) == (0, 0)
    for name in ("0" * 32 + ".partial", "notes.partial", "step-best.pt"):
        (checkpoints.folder / name).touch()
    for step in (9, 10, 10):
        assert checkpoints.save(step, state(step))

    assert names(checkpoints) == ["notes.partial", "step-00000009.pt", "step-00000010.pt", "step-best.pt"]
    assert loaded(checkpoints) == (10, 10)
    assert torch.load(file_of(checkpoints, 9), weights_only=True)["weights"][0] == 9


@pytest.mark.parametrize(
    "damage",
    [partial(os.truncate, length=0), partial(os.truncate, length=20_000), flip, partial(flip, position=-1)],
    ids=["empty", "truncated", "flipped weight", "flipped checksum"],
)
def test_a_damaged_file_is_skipped_and_displaces_no_good_one(tmp_path, caplog, damage):
    checkpoints = Checkpoints(tmp_path, keep=2)
    for step in (1, 2):
        checkpoints.save(step, state(step))
    damage(file_of(checkpoints, 2))

    assert loaded(checkpoints) == (1, 1)
    assert "step-00000002.pt is damaged" in caplog.text
    checkpoints.save(3, state(3))
    assert names(checkpoints) == ["step-00000001.pt", "step-00000002.damaged", "step-00000003.pt"]


def test_what_could_not_be_resumed_is_refused_at_once(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    with pytest.raises(TypeError, match=r"argparse\.Namespace.*weights_only"):
        checkpoints.save(1, {"args": argparse.Namespace()})
    with pytest.raises(ValueError, match="step is -1"):
        checkpoints.save(-1, {})
    with pytest.raises(ValueError, match="keep is 0"):
        Checkpoints(tmp_path, keep=0)
    assert names(checkpoints) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a tmpfs needs root")
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()

    def fill(_):
        assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0  # The mount then ends with this process.
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128k", "tmpfs", disk], check=True)
        checkpoints = Checkpoints(keep=1)
        assert checkpoints.save(1, state(1))
        (disk / "ballast").write_bytes(bytes(60_000))

        assert not checkpoints.save(1, state(5))
        assert not checkpoints.save(2, state(2))
        assert names(checkpoints) == ["step-00000001.pt"]
        assert loaded(checkpoints) == (1, 1)
        (disk / "ballast").unlink()
        assert checkpoints.save(3, state(3))

    with World(fill, [disk]) as world:
        world.succeed()
    assert "Checkpoint 2 was not saved" in world.output(0)
    assert "No space left on device" in world.output(0)


def test_all_ranks_get_the_newest_intact_checkpoint_of_any_node(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "CHUNK_BYTES", 10_000)
    nodes = "abbc"
    # What each node saves, as {step: value}; the (node, step) then damaged; what all must load.
    cases = {
        "everywhere": ({"a": {2: 2}, "b": {2: 2}, "c": {2: 2}}, [], (2, 2)),
        "on one node": ({"b": {1: 1}, "c": {1: 1, 2: 2}}, [], (2, 2)),
        "newest damaged": ({"a": {1: 1, 3: 3}, "b": {2: 2}}, [("a", 3)], (2, 2)),
        "intact once": ({"a": {2: 2}, "b": {2: 2}, "c": {2: 2}}, [("a", 2), ("b", 2)], (2, 2)),
        "same step": ({"a": {1: 1}, "b": {2: 7}, "c": {2: 8}}, [], (2, 7)),
        "all damaged": ({"b": {1: 1}}, [("b", 1)], None),
        "nowhere": ({}, [], None),
        "unwritable": ({"c": {2: 2}}, [], (2, 2)),
    }
    for case, (saved, damaged, _) in cases.items():
        for node, values in saved.items():
            for step, value in values.items():
                Checkpoints(tmp_path / node / case).save(step, state(value))
        for node, step in damaged:
            flip(file_of(Checkpoints(tmp_path / node / case), step))
    (tmp_path / "a/unwritable").touch()

    def load(rank):
        dist.init_process_group("gloo")
        for case, (*_, expected) in cases.items():
            checkpoints = Checkpoints(tmp_path / nodes[rank] / case)
            assert (loaded(checkpoints) if expected else checkpoints.load()) == expected, case
        if rank:  # Rank 0 stays away, as a dead peer would.
            assert Checkpoints().save(1, state(rank)) == (rank != 2)
        dist.barrier()
        dist.destroy_process_group()

    with World(load, [tmp_path / node for node in nodes]) as world:
        world.succeed()
    for case, (*_, expected) in cases.items():
        for node in "bc" if case == "unwritable" else "abc":
            checkpoints = Checkpoints(tmp_path / node / case)
            assert (loaded(checkpoints) if expected else checkpoints.load()) == expected, (case, node)
    assert loaded(Checkpoints(tmp_path / "b/checkpoints")) == (1, 1)


def test_sigterm_waits_for_the_end_of_a_step_and_ignores_that_of_a_child(tmp_path):
    def train(_):
        halves = []
        with SaveOnSigterm(lambda: print("saved", halves)) as guard:
            child = FORK.Process(target=signal.raise_signal, args=(signal.SIGTERM,))
            child.start()
            child.join(DEADLINE)
            assert child.exitcode == -signal.SIGTERM
            with guard.held():
                halves.append(1)
                signal.raise_signal(signal.SIGTERM)
                Checkpoints().save(1, state(1))  # Gives the thread its chance to go too early.
                halves.append(2)
            threading.Event().wait()

    with World(train, [tmp_path / "a"]) as world:
        assert world.wait() == [143]
    assert world.output(0) == "saved [1, 2]\n"


def test_an_error_saves_only_a_whole_step_and_is_raised(monkeypatch):
    monkeypatch.setattr(sigterm, "SIGNAL_SPREAD", 0)
    saves, handler = [], signal.getsignal(signal.SIGTERM)

    with pytest.raises(RuntimeError, match="peer"), SaveOnSigterm(lambda: saves.append("whole")):
        raise RuntimeError("Connection closed by peer")
    guard = SaveOnSigterm(lambda: saves.append("half"))
    with pytest.raises(RuntimeError, match="memory"), guard, guard.held():
        raise RuntimeError("out of memory")

    assert saves == ["whole"]
    assert signal.getsignal(signal.SIGTERM) == handler
