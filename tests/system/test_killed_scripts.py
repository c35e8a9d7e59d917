"""Other people's scripts under real supervisors and torchrun, killed at random moments."""

import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest

from wiretrain_node.checkpoints.intact import is_whole

from ..waiting import wait_for
from .pair import PROGRAMS, supervised

pytestmark = pytest.mark.long

KILLS, STEPS_BETWEEN_SAVES = 10, 3


class TrainerSaves:
    script, place = "trainer.py", "out"

    @staticmethod
    def mark(src):
        return max(src.glob("out/checkpoint-*"), key=lambda path: int(path.name[11:]), default=None)

    @staticmethod
    def is_done(src):
        state = TrainerSaves.mark(src) / "trainer_state.json"
        return state.exists() and state.stat().st_size > 0 and is_whole(state)


class SnapshotSaves:
    script, place = "one_snapshot.py", "snapshot.pt"

    @staticmethod
    def mark(src):
        with suppress(FileNotFoundError):
            return (src / "snapshot.pt").stat().st_mtime_ns
        return None

    @staticmethod
    def is_done(src):
        return is_whole(src / "snapshot.pt")


def worker_of(node):
    """Its process id on this machine, so that a signal reaches it within a save's few milliseconds."""
    inside = node.node.run("readlink", "/proc/self/ns/pid").strip()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (
                os.readlink(process / "ns/pid") == inside
                and b"-u\0train.py" in (process / "cmdline").read_bytes()
            ):
                return int(process.name)
    raise AssertionError(f"{node.name} has no worker")


def await_save(saves, src, *, to_end):
    before = saves.mark(src)
    wait_for(lambda: saves.mark(src) != before, "a save to begin", every=0.0005)
    if to_end:
        wait_for(lambda: saves.is_done(src), "the save to end", every=0.01)


def starts(node):
    return [int(step) for step in re.findall(r"starts at step (\d+)", node.log)]


@pytest.mark.parametrize("saves", [TrainerSaves, SnapshotSaves])
def test_a_killed_script_resumes_from_one_of_its_last_two_whole_checkpoints(tmp_path, saves):
    random, torn = Random(0), 0
    with supervised(tmp_path, real_torch=True) as pair:
        src = pair.a.data.current_src
        pair.launch(
            (PROGRAMS / saves.script).read_text(),
            checkpoint_dir=f"/job/src/{saves.place}",
            max_restarts=KILLS,
        )
        wait_for(lambda: starts(pair.a), "the first attempt", 300)
        for kill in range(1, KILLS + 1):
            in_mid_save = kill % 2
            victim = worker_of(pair.a if in_mid_save else random.choice([pair.a, pair.b]))
            await_save(saves, src, to_end=True)
            whole = starts(pair.a)[-1] + STEPS_BETWEEN_SAVES
            if in_mid_save:
                await_save(saves, src, to_end=False)
            time.sleep(random.uniform(0, 0.004 if in_mid_save else 2.5))  # The random moment.
            os.kill(victim, signal.SIGKILL)
            torn += in_mid_save and not saves.is_done(src)

            wait_for(
                lambda kill=kill: len(starts(pair.a)) > kill and len(starts(pair.b)) > kill, "a restart", 300
            )

            # It has finished the save `whole`, and perhaps the next.
            assert whole - STEPS_BETWEEN_SAVES <= starts(pair.a)[-1] == starts(pair.b)[-1]
            assert starts(pair.a)[-1] > 0
            assert pair.a.status()["job"]["attempt"] == kill + 1
    assert torn, "no kill has caught a save half-way"


def test_ranks_may_finish_more_than_five_minutes_apart(tmp_path):
    with supervised(tmp_path, real_torch=True) as pair:
        pair.launch("import os, time; time.sleep(320 * int(os.environ['RANK']))")

        assert pair.outcome()["state"] == "succeeded"
