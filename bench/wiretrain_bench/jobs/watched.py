"""Trains as fast as it can, and writes down what wiretrain's watch costs it: its thread and its hooks."""

import json
import os
import time
from pathlib import Path
from typing import Any

WATCHERS = [task for task in Path("/proc/self/task").iterdir() if int(task.name) != os.getpid()]

import torch  # noqa: E402  It starts threads of its own.

SECONDS = 20


def watchers_seconds() -> float:
    return sum(int((task / "schedstat").read_text().split()[0]) for task in WATCHERS) / 1e9


torch.set_num_threads(1)
torch.distributed.init_process_group("gloo")
layers = (torch.nn.Linear(256, 256) for _ in range(8))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
registry: dict[int, Any] = torch.optim.Optimizer.register_step_post_hook.__globals__[
    "_global_optimizer_post_hooks"
]
hooks = list(registry.values())
registry.clear()
assert WATCHERS
assert hooks
began, before, in_hooks, steps = time.monotonic(), watchers_seconds(), 0.0, 0
while time.monotonic() < began + SECONDS:
    model(torch.ones(32, 256)).square().mean().backward()
    optimizer.step()
    at = time.thread_time()
    for hook in hooks:
        hook(optimizer, (), {})
    in_hooks, steps = in_hooks + time.thread_time() - at, steps + 1
cost = {"share": (watchers_seconds() - before + in_hooks) / SECONDS, "step_seconds": SECONDS / steps}
Path(os.environ["WIRETRAIN_OUTPUT_DIR"], "metrics.jsonl").write_text(json.dumps(cost))
torch.distributed.destroy_process_group()
