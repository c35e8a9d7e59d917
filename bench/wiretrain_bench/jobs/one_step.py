"""Takes one DDP step, and writes the time on the clock."""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(8)).sum().backward()
optimizer.step()
output = Path(os.environ.get("WIRETRAIN_OUTPUT_DIR", "output"))
output.mkdir(exist_ok=True)
(output / "metrics.jsonl").write_text(json.dumps({"clock": time.time()}) + "\n")
dist.destroy_process_group()
