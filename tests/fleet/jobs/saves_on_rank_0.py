"""Like nanoGPT: only rank 0 saves, all ranks load, and --resume crashes if there is no checkpoint."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
path = Path("out/ckpt.pt")
step = torch.load(path)["step"] if "--resume" in sys.argv else 0
print(f"rank {dist.get_rank()} starts at step {step}")
for _ in range(200):
    step += 1
    dist.barrier()
    if dist.get_rank() == 0:
        path.parent.mkdir(exist_ok=True)
        torch.save({"step": step, "weights": torch.randn(100_000)}, path)
    time.sleep(4)
dist.destroy_process_group()
