"""Rank 0 notes its loss after each step, while rank 1 has yet to make it. The first attempt crashes."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, out = dist.get_rank(), Path("lags")
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
out.mkdir(exist_ok=True)
start = torch.load(out / "ckpt.pt") if (out / "ckpt.pt").exists() else 0
print("starts at", start)

for step in range(start + 1, 13):
    dist.barrier()
    if (os.environ["WIRETRAIN_ATTEMPT"], step) == ("1", 10):
        os.abort()
    time.sleep(0.5 * (rank == 1))
    optimizer.step()
    if rank == 0:
        (out / "loss.txt").write_text(str(1 / step))
        if step == 5:
            torch.save(step, out / "ckpt.pt")
dist.destroy_process_group()
