"""Every check holds in every schedule."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from . import sickness
from .checks import Violation
from .kinds import KINDS
from .schedule import Schedule

BATCH = 500
BATCHES, LONG_BATCHES = 4, 200
# For the other kinds: the size of a batch, and what must happen in it.
OTHERS = {
    "crowd": (500, ("succeeded", "restart", "resume")),
    "loss": (100, ("new leader", "outlived", "taken back")),
    "sickness": (300, sickness.KINDS),
    "queue": (300, ("ran", "dead")),
    "islands": (150, ("succeeded", "failed", "restart", "round", "new leader", "outlived")),
}


def batches(quick, long):
    return [pytest.param(n, marks=[pytest.mark.chaos] * (n >= quick)) for n in range(quick + long)]


def play(kind, batch, size):
    seen = Counter()
    for seed in range(batch * size, (batch + 1) * size):
        try:
            seen += KINDS[kind](seed).play()
        except (Violation, Exception) as error:
            pytest.fail(f"{error!r}\nReplay it with: make replay SEED={seed} KIND={kind}")
    return seen


@pytest.mark.parametrize("batch", batches(BATCHES, LONG_BATCHES))
def test_no_schedule_breaks_a_rule(batch):
    seen = play("faults", batch, BATCH)

    # Schedules in which nothing happens would pass as well.
    assert min(seen[event] for event in ("succeeded", "failed", "restart", "resume")) > BATCH / 10
    assert all(seen[event] for event in ("stopped", "new leader"))


@pytest.mark.parametrize("batch", batches(1, 20))
@pytest.mark.parametrize("kind", OTHERS)
def test_nor_does_one_of_another_kind(kind, batch):
    size, events = OTHERS[kind]

    seen = play(kind, batch, size)

    assert all(seen[event] for event in events)


@pytest.mark.parametrize(
    "seed", [1334, 6517, 14714, 23724, 24243, 31709, 32327, 37851, 43362, 45127, 65901, 80581, 96755, 97815]
)
def test_a_rare_schedule_that_has_shown_a_bug_passes(seed):
    assert Schedule(seed).play()


def test_a_thawed_leader_does_not_count_its_pause_against_the_islands():
    assert KINDS["islands"](2724).play()


def test_a_seed_replays_in_another_process():
    here = []
    Schedule(7, trace=here.append).play()
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "1"}
    there = subprocess.check_output([sys.executable, "-m", __package__, "7"], env=env, text=True)
    assert there.splitlines() == here
    assert any("FAULT" in line for line in here)
