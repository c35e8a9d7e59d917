"""All-reduces 32 MiB once to warm up, then for some seconds, and writes how long each took.

An argument cuts the tensor into that many parts, which are reduced at once as DDP's buckets are.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

SECONDS = 4
PARTS = int(sys.argv[1]) if sys.argv[1:] else 1

torch.set_num_threads(1)
dist.init_process_group("gloo")
values = torch.zeros(8 << 20)
dist.all_reduce(values)
took: list[float] = []
enough = torch.tensor(0)
while not enough:
    began = time.perf_counter()
    for transfer in [dist.all_reduce(part, async_op=True) for part in values.chunk(PARTS)]:
        transfer.wait()
    took.append(time.perf_counter() - began)
    dist.broadcast(enough.fill_(sum(took) > SECONDS), 0)
output = Path(os.environ.get("WIRETRAIN_OUTPUT_DIR", "output"))
output.mkdir(exist_ok=True)
lines = (json.dumps({"seconds": seconds, "bytes": values.nbytes}) + "\n" for seconds in took)
(output / "metrics.jsonl").write_text("".join(lines))
dist.destroy_process_group()
