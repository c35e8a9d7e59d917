"""Exchanges a marker five times a second, until rank 0 finds a file named `release` in its output."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

output = Path(os.environ["WIRETRAIN_OUTPUT_DIR"])
(output / "release").unlink(missing_ok=True)
dist.init_process_group("gloo")
rank = dist.get_rank()
# Assembled here, so that the marker does not travel in this file.
marker = torch.tensor(list(("PLAIN" + "TEXT-MARKER-").encode() * 8), dtype=torch.uint8)
for step in range(5 * 900):
    dist.all_gather([torch.empty_like(marker) for _ in range(dist.get_world_size())], marker)
    released = torch.tensor(int((output / "release").exists()))
    dist.broadcast(released, 0)
    if released:
        break
    (output / "steps").write_text(str(step))
    print(f"step {step} on rank {rank} at {time.time()}")
    time.sleep(0.2)
dist.destroy_process_group()
