"""Telling a stall from slow work, whom it waits for, and which hosts to leave out."""

import math
import signal

import pytest

from wiretrain_node.health import stalls
from wiretrain_node.health.monitor import Monitor
from wiretrain_node.health.postmortem import TRACEBACK, Trail
from wiretrain_node.health.strikes import Strikes
from wiretrain_node.workers.usage import Use

from .test_leader import Scene, suspect

LIMIT = 30


def node(rank, *, idle=99, collectives=8, **changes):
    work = {
        "rank": rank,
        "steps": 3,
        "groups": {"world": collectives},
        "where": "collective",
        "silent": False,
    }
    work |= {"still": 99, "idle": idle, "stack": ["c10d.py:1 all_reduce"], "own_line": ""}
    return {"workers": [work | changes], "idle": 99, "has_trained": False}


OWN = {"where": "own", "stack": ["train.py:7 load"]}
BACKWARD = {"where": "own", "stack": ["graph.py:9 _engine_run_backward"]}


@pytest.mark.parametrize(
    ("others", "sick"),
    [
        ({}, OWN | {"collectives": 7}),
        (BACKWARD, OWN),
        (BACKWARD, BACKWARD | {"collectives": 7}),
        ({}, {"silent": True, "collectives": 9}),
        (OWN | {"groups": {"world": 8, "copy": 5}}, OWN | {"groups": {"world": 8, "copy": 4, "its own": 9}}),
        ({"idle": 0}, OWN),
    ],
    ids=[
        "collective",
        "backward",
        "fewer begun",
        "stopped",
        "fewer in another group",
        "the others spin in a collective",
    ],
)
def test_the_rank_that_the_others_wait_for_is_named(others, sick):
    stall = stalls.in_training({"a": node(0, **others), "b": node(1, **sick), "c": node(2, **others)}, LIMIT)

    assert (stall.failure["host"], stall.failure["rank"], stall.is_clear) == ("b", 1, True)


def test_ranks_that_look_alike_are_all_named_and_none_is_held_guilty():
    stall = stalls.in_training({"a": node(0, **OWN), "b": node(1, **OWN)}, LIMIT)

    assert "The same goes for rank 1" in stall.failure["message"]
    assert not stall.is_clear


def vitals(**changes):
    counts = dict.fromkeys(("rank", "steps", "collectives", "moves", "seconds"), 0)
    return {"pid": 7, **counts, "where": "own", "groups": {}, "stack": [], "own_line": ""} | changes


@pytest.mark.parametrize(
    ("cpu", "io", "network", "is_stall"),
    [(1, 0, 0, False), (0, 1e6, 0, False), (0, 0, 1e5, False), (0.01, 500, 500, True)],
    ids=["evaluation", "save", "download", "only background"],
)
@pytest.mark.parametrize("pid", [7, 8], ids=["itself", "its child"])
def test_work_without_steps_is_progress(cpu, io, network, is_stall, pid):
    monitor = Monitor(0)
    for now in range(2 * LIMIT):
        monitor.hear(vitals(moves=now), now)
        processes = {7: Use(1), 8: Use(7)}
        processes[pid] = processes[pid]._replace(cpu=cpu * now, io=io * now)
        monitor.measure(processes, {"a socket": network * now}, now)

    stall = stalls.in_training({"a": monitor.activity(now, has_trained=False)}, LIMIT)

    assert bool(stall) == is_stall


def failure(host, error="RuntimeError: CUDA error 719"):
    return {"host": host, "message": "rank exited with status 1", "output": f"{TRACEBACK}\n{error}"}


def left_out(*attempts, apart=1):
    strikes = Strikes({})
    for number, (cause, *others) in enumerate(attempts):
        strikes.note(cause, others, apart * number, may_spare=True)
    return list(strikes.left_out)


def test_a_host_is_left_out_after_its_second_failure_in_an_hour():
    twice = [[failure("b")]] * 2

    assert (left_out(twice[0]), left_out(*twice), left_out(*twice, apart=4000)) == ([], ["b"], [])


def test_failures_that_differ_count_from_the_third():
    attempts = [[failure("b", error)] for error in ("OSError: a", "KeyError: b", "ValueError: c")]

    assert (left_out(*attempts[:2]), left_out(*attempts)) == ([], ["b"])


def test_a_bug_on_all_hosts_blames_none():
    assert left_out(*[[failure("b"), failure("a")]] * 3) == []


def test_a_host_is_taken_back_when_the_failure_follows_the_job():
    assert left_out(*[[failure("a", "KeyError: 3")]] * 2, *[[failure("b", "KeyError: 4")]] * 3) == []


@pytest.mark.parametrize(
    ("line", "status", "out_of_memory", "words"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate", 1, False, "ran out of GPU memory"),
        ("RuntimeError: No CUDA GPUs are available", 1, False, "has lost its GPU"),
        ("", -signal.SIGKILL, True, "the host's OOM killer"),
        ("DataLoader worker (pid 9) is killed by signal: Killed.", 1, True, "the host's OOM killer"),
        ("", -signal.SIGKILL, False, "was killed by signal 9"),
    ],
)
def test_each_way_to_run_out_or_lose_a_gpu_has_its_own_message(line, status, out_of_memory, words):
    trail = Trail(status=status, out_of_memory=out_of_memory)
    trail.extend([line], 0)

    assert words in trail.suspect(host="a", name="rank 0", rank=0)["failure"]["message"]


def with_a_busy_core(rank=0, *, is_silent=False, faults=0, childrens_cpu=0, moves_every=math.inf):
    monitor = Monitor(0)
    for now in range(2 * LIMIT):
        if not (is_silent and now):
            monitor.hear(vitals(rank=rank, moves=now // moves_every), now)
        monitor.measure({7: Use(1, cpu=now, childrens_cpu=childrens_cpu * now, faults=faults * now)}, {}, now)
    return monitor.activity(now, has_trained=False)


@pytest.mark.parametrize("is_silent", [False, True], ids=["without the GIL", "with it"])
@pytest.mark.parametrize(
    ("signs", "is_stall"),
    [({}, True), ({"faults": 5}, True), ({"faults": 5000}, False), ({"childrens_cpu": 1}, False)],
    ids=["a spin", "and background", "a compiler's memory", "its children"],
)
def test_a_busy_core_inside_one_call_is_no_sign_of_work(is_silent, signs, is_stall):
    assert bool(stalls.in_training({"a": with_a_busy_core(is_silent=is_silent, **signs)}, LIMIT)) == is_stall


def test_an_evaluation_with_long_batches_is_no_stall():
    assert stalls.in_training({"a": with_a_busy_core(moves_every=LIMIT - 2)}, LIMIT) is None


def test_a_stopped_rank_is_noticed_while_its_peers_spin():
    nodes = {"a": with_a_busy_core(0), "b": node(1, **OWN, silent=True)}

    assert stalls.in_training(nodes, LIMIT).failure["host"] == "b"


def test_the_report_has_the_users_own_line_and_tells_of_unequal_steps():
    nodes = {"a": node(0, steps=41), "b": node(1, steps=40, **BACKWARD, own_line="train.py:12 main")}

    assert stalls.in_training(nodes, LIMIT).failure["message"] == (
        "rank 1 has made no progress for 30 s in train.py:12 main, inside graph.py:9 _engine_run_backward. "
        "The others wait for it. The ranks have taken unequal numbers of steps, between 40 on rank 1 and 41 "
        "on rank 0"
    )


def test_long_work_still_counts_once_it_ends_in_a_collective():
    monitor = Monitor(0)
    for now in range(2 * LIMIT):
        monitor.hear(vitals(moves=now), now)
        monitor.measure({7: Use(1, now)}, {}, now)
    monitor.hear(vitals(where="collective"), now)

    assert stalls.in_training({"a": monitor.activity(now, has_trained=False)}, LIMIT) is None


def test_a_rank_that_times_out_on_a_hung_one_is_not_blamed():
    scene, waits = Scene().running(), "RuntimeError: Timed out waiting 1800000ms for recv operation"
    for now in range(2, 200):
        for rank, host in enumerate("abc"):
            activity = node(rank, idle=999, still=999, **(OWN if host == "c" else {})) | {"idle": 999}
            scene.at(now, "running", host, activity=activity)

    scene.at(now, "ready", "a", suspect=suspect("a", [TRACEBACK, waits]))

    assert scene.at(now, "ready", "bc")["failure"]["host"] == "c"


def test_a_like_failure_days_later_does_not_clear_a_host():
    strikes = Strikes({})
    for host, now in (("a", 0), ("a", 1), ("b", 10**6)):
        strikes.note(failure(host), [], now, may_spare=True)

    assert list(strikes.left_out) == ["a"]
