"""Workers that share a host's folder, and reach their steps at different times."""

import math
from itertools import pairwise
from random import Random

import pytest
import torch

from wiretrain_node.patches import saves

from .mirrors import archive


@pytest.fixture
def two(trainers):
    trainers.restart("a", procs=2)
    trainers.step()
    return trainers


def test_what_one_worker_has_written_waits_for_the_step_of_the_other(two):
    two.restart("ab", procs=2)
    two.step()
    two.write("a", "0.dat", b"1")
    for host, worker in ("a0", "b0", "b1"):
        two.step_of(host, 2, worker=int(worker))
    two.snapshot()
    assert not two.said

    two.write("a", "1.dat", b"1")
    two.step_of("a", 2, worker=1)
    two.steps = 2
    two.step()
    assert two.restart("ab") == {"0.dat": b"1", "1.dat": b"1"}


@pytest.mark.parametrize("looks_at", [[2], []], ids=["the writer has looked", "its step was too short"])
def test_a_save_that_only_a_later_worker_finds_open_is_not_in_the_background(two, looks_at):
    for step in looks_at:
        two.step_of("a", step)
    two.save({"g.dat": b"1", "d.dat": b"1"})
    with two.path("a", "d.dat").open("r+b"):
        two.step_of("a", 2, worker=1)
    two.steps = 2
    two.step()

    assert two.restart("a") == {"g.dat": b"1", "d.dat": b"1"}


@pytest.mark.parametrize("found_by", [1, 2])
def test_a_save_that_is_open_before_all_workers_reach_a_step_is_in_the_background(two, found_by):
    two.save({"g.dat": b"1", "d.dat": b"1"})
    two.step()
    two.write("a", "g.dat", b"2")
    with two.path("a", "g.dat").open("r+b"):
        for worker in range(found_by):
            two.step_of("a", 3, worker=worker)
    for worker in range(found_by, 2):
        two.step_of("a", 3, worker=worker)
    two.steps = 3
    two.step()

    assert two.restart("a") == {"g.dat": b"1", "d.dat": b"1"}


def test_a_worker_that_writes_after_each_step_waits_for_a_slower_one(two):
    two.write("a", "ckpt.pt", archive("1"))
    for step in (2, 3):
        assert two.step_of("a", step)
        assert not two.step_of("a", step, worker=1)
        assert not two.step_of("a", step)
        two.write("a", "loss", b"%d" % step)

    assert two.restart("a") == {"ckpt.pt": archive("1"), "loss": b"2"}


@pytest.mark.parametrize(("step", "waits"), [(8, False), (9, False), (12, False), (16, True), (17, False)])
def test_it_waits_only_for_one_that_is_to_look_at_its_step(two, step, waits):
    two.step_of("a", 8, worker=1, stride=8)
    two.write("a", "ckpt.pt", archive("1"))

    assert two.step_of("a", step) == waits


@pytest.mark.parametrize("case", ["nothing is new", "a background save", "a stop", "the other has left"])
def test_nor_does_it_wait_for_nothing(two, case):
    watcher = two.mirrors["a"].replica.watcher
    if case != "nothing is new":
        two.write("a", "ckpt.pt", archive("1"))
    if case == "a stop":
        watcher.stop()
    if case == "the other has left":
        watcher.left({"worker": 1, "is_told": False, "interrupted": []})

    assert not two.step_of("a", 2, is_writing=case == "a background save")


class StandInMirrorAndClock:
    """A look takes 3 ms, and the node's other worker reaches each step `lag` seconds after this one."""

    def __init__(self, lag):
        self.now, self.lag, self.promises, self.waits = 1000, lag, {}, {}
        self.worker = saves.Worker()
        self.worker._leave_at_exit = lambda: None

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def ask(self, _, step, next, **__):
        self.sleep(0.003)
        self.promises[step] = next
        return {"is_early": step > 1 and self.now < self.began + self.lag}

    def train(self, steps):
        for seconds in steps:
            self.began = self.now = self.now + seconds
            self.worker.after_step(torch)
            self.waits[self.worker.steps] = self.now - self.began


@pytest.fixture
def lagging(monkeypatch):
    def start(lag):
        monkeypatch.setattr(saves, "time", stand_in := StandInMirrorAndClock(lag))
        monkeypatch.setattr(saves, "ask", stand_in.ask)
        return stand_in

    return start


def test_a_wait_for_a_slower_worker_makes_looks_no_rarer(lagging):
    node = lagging(0.5)

    node.train([2] * 100)

    assert list(node.promises) == list(range(1, 101))
    assert all(0.5 <= node.waits[step] < 0.51 for step in range(2, 101))


def test_after_the_first_two_waits_in_vain_take_a_hundredth_of_the_time(lagging):
    node = lagging(math.inf)

    node.train([2] * 2000)

    assert len(node.promises) == 2000
    assert max(node.waits.values()) < saves.LONGEST_WAIT_SECONDS + 0.01
    later = [seconds for seconds in node.waits.values() if seconds > 1][2:]
    assert 0 < sum(later) <= saves.SHARE * (4000 + sum(node.waits.values()))


def test_a_worker_looks_when_it_has_said_so_however_its_steps_vary(lagging):
    node, random = lagging(0), Random(0)

    node.train(random.choice([0.001, 0.01, 0.1]) for _ in range(5000))

    looks = list(node.promises)
    assert all(step < later <= node.promises[step] for step, later in pairwise(looks))
    assert len(looks) < 1000


def test_a_wait_ends_once_a_signals_handler_has_written(lagging):
    node = lagging(3)
    node.sleep = lambda seconds: node.worker.note_write("shard-0.pt")

    node.train([1, 1])

    assert node.waits[2] == 0


def save_without_steps(trainers, name, step, ranks):
    for rank in ranks:
        host, local = "abc"[rank // 2], rank % 2
        trainers.write(host, name.format(rank=rank, local=local, step=step), archive(str(step)))


def held_steps(trainers, hosts):
    contents = {content for host in hosts for content in trainers.files(host).values()}
    return {step for step in (5, 10, 15) if archive(str(step)) in contents}


@pytest.mark.parametrize(
    "name", ["shard-{rank}.pt", "shard{local}.pt", "step-{step}/part{rank}", "rank{rank}_step{step}.pt"]
)
@pytest.mark.parametrize(("ranks", "newest"), [(3, 5), (4, 10)])
def test_without_steps_a_save_needs_a_file_of_each_worker(trainers, name, ranks, newest):
    trainers.restart("ab", procs=2)
    save_without_steps(trainers, name, 5, range(4))
    trainers.snapshot()
    save_without_steps(trainers, name, 10, range(ranks))

    trainers.restart("ab", are_alike=False)

    assert max(held_steps(trainers, "ab")) == newest


@pytest.mark.parametrize(("before", "after"), [("abc", "ab"), ("ab", "abc")])
def test_that_holds_when_hosts_leave_or_join(trainers, before, after):
    name = "step-{step}/rank{rank}.pt"
    trainers.restart(before, procs=2)
    save_without_steps(trainers, name, 5, range(2 * len(before)))
    trainers.snapshot()
    trainers.restart(after, procs=2)
    save_without_steps(trainers, name, 10, range(2 * len(after)))
    trainers.snapshot()
    save_without_steps(trainers, name, 15, range(2 * len(after) - 1))

    trainers.restart(after)

    assert trainers.resumes == "step-10"


def test_and_after_an_export_between_two_saves(trainers):
    trainers.restart("a", procs=2)
    for step, ranks in (5, [0, 1]), (10, [0]):
        save_without_steps(trainers, "rank{rank}.pt", step, ranks)
        trainers.snapshot()
        trainers.save({"ema.pt": archive(str(step))})
        trainers.snapshot()

    trainers.restart("a")

    assert held_steps(trainers, "a") == {5}


def test_epochs_are_not_taken_for_ranks(trainers):
    trainers.restart("ab", procs=2)
    trainers.save({"epoch_0.pt": archive("0"), "epoch_1.pt": archive("1")})
    trainers.snapshot()
    trainers.save({"epoch_2.pt": archive("2")})

    trainers.restart("ab")

    assert trainers.resumes == "epoch_2.pt"
