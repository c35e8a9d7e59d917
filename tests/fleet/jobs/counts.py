"""Resumes from a number, saves the next one and exits at once. Only rank 0 saves."""

import os
from pathlib import Path

import torch.distributed as dist

dist.init_process_group("gloo")
saved = Path("/job/output/state/count.json")
count = int(saved.read_text()) if saved.exists() else 0
print(f"starts at {count}")
dist.barrier()  # Or a slow rank would read what rank 0 saves now.
dist.destroy_process_group()
if os.environ["RANK"] == "0":
    saved.parent.mkdir(exist_ok=True)
    saved.write_text(str(count + 1))
    Path("/job/output/result.txt").write_text(f"launch {os.environ['WIRETRAIN_LAUNCH']}")
