"""The doctor's all-reduce: one process for each worker, as the workers' user and under a deadline."""

from __future__ import annotations

import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    CollectiveRequest,
    Duration,
    Empty,
    Reduced,
    WorkerResult,
)

from .account import Account
from .environment import with_startup

SHOWN_LINES = 8
PROGRAM = """
import os, time, torch, torch.distributed as dist
from wiretrain_node.patches import table
table.apply(table.of_the_node(os.environ))
device = os.environ.get("WIRETRAIN_DEVICE", "cpu")
if device != "cpu":
    torch.cuda.set_device(device)
print("waiting for the others", flush=True)
dist.init_process_group("gloo" if device == "cpu" else "nccl")
dist.all_reduce(torch.ones(1, device=device))
print("reducing 1 MiB", flush=True)
values = torch.full((1 << 18,), dist.get_rank() + 1.0, device=device)
began = time.monotonic()
dist.all_reduce(values)
size = dist.get_world_size()
assert torch.allclose(values, torch.full_like(values, size * (size + 1) / 2)), "the sum is wrong"
print("took", time.monotonic() - began, flush=True)
dist.destroy_process_group()
"""


class Collective:
    """It is started on all nodes first and awaited afterwards, so that any number of forks will do."""

    def __init__(self) -> None:
        self._workers: list[Future[WorkerResult]] = []

    def start(self, request: CollectiveRequest) -> Empty:
        account, pool = Account.of(request["user"]), ThreadPoolExecutor(len(request["workers"]))
        self._workers = [pool.submit(_run, account, env, request["seconds"]) for env in request["workers"]]
        pool.shutdown(wait=False)
        return {}

    def finish(self, request: Duration) -> Reduced:
        return {"workers": [worker.result() for worker in self._workers]}


def _run(account: Account, env: dict[str, str], seconds: float) -> WorkerResult:
    state: Literal["failed", "hung"]
    with account.spawn(
        [sys.executable, "-c", PROGRAM], env=with_startup(env), output=subprocess.PIPE
    ) as process:
        try:
            output, state = process.communicate(timeout=seconds)[0], "failed"
        except subprocess.TimeoutExpired:
            process.kill()
            output, state = process.communicate()[0], "hung"
    lines = output.decode(errors="replace").splitlines()
    took = [float(line.split()[1]) for line in lines if line.startswith("took ")]
    if took and process.returncode == 0:
        return {"state": "ok", "seconds": took[0]}
    return {"state": state, "output": "\n".join(lines[-SHOWN_LINES:])}
