"""Saves two pickles and each host's loader every five steps, and ends each attempt in another way."""

import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, attempt, out = dist.get_rank(), int(os.environ["WIRETRAIN_ATTEMPT"]), Path("out")
optimizer, step = torch.optim.SGD([torch.zeros(1, requires_grad=True)]), 0
paused = threading.Event()
out.mkdir(exist_ok=True)
if sys.argv[1:]:
    step, *others = (
        pickle.loads((out / f"{name}.pkl").read_bytes()) for name in ("generator", "critic", "loader")
    )
    assert others == [step, (step, rank)]
print("starts at", step, "from", sys.argv[1:])


def save(between=lambda: None):
    (out / "loader.pkl").write_bytes(pickle.dumps((step, rank)))
    if rank == 0:
        (out / "generator.pkl").write_bytes(pickle.dumps(step))
        between()
        (out / "critic.pkl").write_bytes(pickle.dumps(step))


def await_sigterm():
    from wiretrain_node.patches.events import tell

    tell(problem="planted", reason="worker_failed")
    time.sleep(600)


def save_and_exit(*_):
    save()
    sys.exit(143)


while step < 20:
    optimizer.step()
    step += 1
    dist.barrier()
    with (out / "metrics.csv").open("a") as metrics:
        print(step, file=metrics)
    if (attempt, step) == (1, 2):
        (out / "samples.json").write_text("{}")
    elif (attempt, step, rank) == (1, 4, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    elif (attempt, step) == (2, 10):
        save(between=lambda: sys.exit(1))
    elif (attempt, step) == (3, 15):  # A save in the background, which never gets to its second file.
        threading.Thread(target=save, args=(lambda: (paused.set(), time.sleep(600)),), daemon=True).start()
        rank or paused.wait()
        for _ in range(20):
            time.sleep(0.1)
            optimizer.step()
        os.abort()
    elif (attempt, step) == (4, 13):  # SIGTERM comes between two files, and the handler only exits.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        dist.barrier()
        save(between=await_sigterm)
        time.sleep(600)
    elif (attempt, step) == (5, 18):  # As when a host is taken back.
        signal.signal(signal.SIGTERM, save_and_exit)
        dist.barrier()
        time.sleep(600) if rank else await_sigterm()
    elif step % 5 == 0:
        save()
dist.destroy_process_group()
