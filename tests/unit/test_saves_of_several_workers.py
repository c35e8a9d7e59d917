"""Workers that share a host's folder, and reach their steps at different times."""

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


@pytest.mark.parametrize(
    ("own", "others", "waits"), [(9, 8, True), (16, 8, True), (11, 8, False), (9, 9, False), (9, 10, False)]
)
def test_it_waits_only_for_one_that_may_yet_look_at_its_step(two, own, others, waits):
    two.step_of("a", others, worker=1)
    two.write("a", "ckpt.pt", archive("1"))

    assert two.step_of("a", own) == waits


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


class StandInClock:
    def __init__(self):
        self.now = 1000

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.mark.parametrize(
    ("step_seconds", "lag", "wait", "looks"),
    [(1, 0.5, 0.5, range(1, 65)), (1, 1e9, 2, [1, 2, 3]), (60, 1e9, 5, [1, 2, 3, 16, 32, 48, 64])],
)
def test_a_wait_is_short_and_only_one_in_vain_makes_looks_rarer(monkeypatch, step_seconds, lag, wait, looks):
    worker, clock, waits, looked = saves.Worker(), StandInClock(), [], set()

    def ask(_, step, **__):
        clock.sleep(0.001)
        looked.add(step)
        return {"is_early": step > 1 and clock.now < began + lag}

    monkeypatch.setattr(saves, "time", clock)
    monkeypatch.setattr(saves, "ask", ask)
    monkeypatch.setattr(worker, "_leave_at_exit", lambda: None)
    for _ in range(64):
        clock.sleep(step_seconds)
        began = clock.now
        worker.after_step(torch)
        waits.append(clock.now - began)

    assert waits[1] == pytest.approx(wait, abs=0.01)
    assert max(waits) < saves.LONGEST_WAIT_SECONDS + 0.01
    assert looked == set(looks)


@pytest.mark.parametrize("name", ["shard-{rank}.pt", "step-{step}/part{rank}", "rank{rank}_step{step}.pt"])
@pytest.mark.parametrize(("ranks", "resumes"), [(1, 5), (2, 10)])
def test_without_steps_a_save_needs_a_file_of_each_rank(trainers, name, ranks, resumes):
    for step, count in (5, 2), (10, ranks):
        trainers.save({name.format(rank=rank, step=step): archive(str(step)) for rank in range(count)})
        trainers.snapshot()

    files = trainers.restart("abc")

    assert all(files[name.format(rank=rank, step=resumes)] == archive(str(resumes)) for rank in (0, 1))
    assert (archive("10") in files.values()) == (resumes == 10)
