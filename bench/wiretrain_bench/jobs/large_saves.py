"""Rank 0 saves so many MB, so many times. It also copies each file to the other hosts by plain TCP.

A step sleeps, as a GPU's leaves the CPU alone, and uses no link. The lab's hosts share one clock.
"""

import json
import os
import shutil
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import mean

import torch
import torch.distributed as dist

STEP_SECONDS, QUIET_STEPS, PORT = 0.1, 30, 29777
OUTPUT = Path(os.environ["WIRETRAIN_OUTPUT_DIR"])
STATE = OUTPUT.resolve().with_name("snapshots") / "state.json"


def step() -> float:
    began = time.time()
    time.sleep(STEP_SECONDS)
    optimizer.step()
    return time.time() - began


def highest(value: float) -> float:
    dist.all_reduce(tensor := torch.tensor(value, dtype=torch.float64), dist.ReduceOp.MAX)
    return tensor.item()


def send(connection: socket.socket, path: Path) -> None:
    with connection, path.open("rb") as stream:
        connection.sendfile(stream)


def plain_copy(path: Path) -> float:
    began = highest(time.time())
    if rank == 0:
        with ThreadPoolExecutor() as pool:
            list(pool.map(send, [server.accept()[0] for _ in range(1, hosts)], [path] * hosts))
    else:
        with (
            socket.create_connection((os.environ["MASTER_ADDR"], PORT)) as connection,
            (OUTPUT / "copy").open("wb") as target,
        ):
            shutil.copyfileobj(connection.makefile("rb"), target, 1 << 20)
    seconds = highest(time.time()) - began
    (OUTPUT / "copy").unlink(missing_ok=True)
    return seconds


def mirror_megabytes() -> float:
    """Its peak."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if b"\0mirror\0" in (process / "cmdline").read_bytes():
                return int((process / "status").read_text().split("VmHWM:")[1].split()[0]) / 1000
    raise RuntimeError("no mirror runs")


dist.init_process_group("gloo")
rank, hosts, (megabytes, repeats) = dist.get_rank(), dist.get_world_size(), map(int, sys.argv[1:])
optimizer, server = torch.optim.SGD(torch.nn.Linear(1, 1).parameters()), socket.create_server(("", PORT))
weights = torch.rand(megabytes * 250_000 * (rank == 0))
with (OUTPUT / "metrics.jsonl").open("w") as metrics:
    for number in range(repeats):
        quiet, path = mean(step() for _ in range(QUIET_STEPS)), Path(f"out/step-{number}.pt")
        if rank == 0:
            path.parent.mkdir(exist_ok=True)
            torch.save(weights.add_(1), path)
            path.with_name(f"step-{number - 1}.pt").unlink(missing_ok=True)
        saved, steps, held = highest(time.time()), [], 0.0
        while not held:
            steps.append(step())
            held = time.time() * (path.name in json.loads(STATE.read_text())["snapshots"][0]["files"])
        line = {"safe": highest(held) - saved, "quiet": highest(quiet), "busy": highest(mean(steps))}
        print(
            json.dumps(line | {"tcp": plain_copy(path), "memory": highest(mirror_megabytes())}), file=metrics
        )
dist.destroy_process_group()
