"""Counts steps with the checkpoint helper, and writes down what it does, also between two collectives."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from wiretrain_torch import Checkpoints

signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The worst case for a split.
dist.init_process_group("gloo")
checkpoints, home = Checkpoints(), Path.home()
step, state = checkpoints.load() or (0, {"total": 0})


def note(event):
    with (home / "ledger").open("a") as ledger:
        ledger.write(
            f"{os.environ['WIRETRAIN_ATTEMPT']} {event} {step} {dist.get_world_size()} {time.time()}\n"
        )


note("resumed")
for _ in range(50_000):
    assert state["total"] == step * (step + 1) // 2
    assert not (home / "crash").exists()
    if (home / "hang").exists():
        (home / "hang").unlink()
        time.sleep(3600)
    time.sleep(5 if (home / "slow").exists() else 0.02)
    released = torch.tensor(int((home / "release").exists()))
    done = dist.all_reduce(released, async_op=True)
    while not done.is_completed():
        note("working")
        time.sleep(0.1)
    done.wait()
    if released:
        break
    step += 1
    state["total"] += step
    if step % 5 == 0 and checkpoints.save(step, state):
        note("saved")
dist.destroy_process_group()
