"""Every check holds in every schedule."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from .checks import Violation
from .schedule import Schedule

BATCH = 500
BATCHES, LONG_BATCHES = 4, 200


@pytest.mark.parametrize(
    "batch",
    [pytest.param(n, marks=[pytest.mark.chaos] * (n >= BATCHES)) for n in range(BATCHES + LONG_BATCHES)],
)
def test_no_schedule_breaks_a_rule(batch):
    seen = Counter()
    for seed in range(batch * BATCH, (batch + 1) * BATCH):
        try:
            seen += Schedule(seed).play()
        except (Violation, Exception) as error:
            pytest.fail(f"{error!r}\nReplay it with: make replay SEED={seed}")
    # Schedules in which nothing happens would pass as well.
    assert min(seen[event] for event in ("succeeded", "failed", "restart", "resume")) > BATCH / 10
    assert seen["stopped"]


@pytest.mark.parametrize("seed", [11404, 17729, 46642, 51436, 61120, 94606])
def test_a_rare_schedule_that_has_shown_a_bug_passes(seed):
    assert Schedule(seed).play()


def test_a_seed_replays_in_another_process():
    here = []
    Schedule(7, trace=here.append).play()
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "1"}
    there = subprocess.check_output([sys.executable, "-m", __package__, "7"], env=env, text=True)
    assert there.splitlines() == here
    assert any("FAULT" in line for line in here)
