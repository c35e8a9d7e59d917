"""A DDP loop that sets no timeout. It writes down when it began, and when it took its first step."""

import time
from pathlib import Path

import torch
import torch.distributed as dist

began = time.time()
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
for step in range(9000):
    model(torch.ones(64)).sum().backward()
    if step == 0:
        Path("/job/home/ticks").write_text(f"{began} {time.time()}")
    time.sleep(0.1)
dist.destroy_process_group()
