"""A DDP loop of ten steps a second that saves every 15 s. It hangs when it finds the file ~/hang."""

import json
import time
from pathlib import Path

import torch
import torch.distributed as dist

from wiretrain_torch import Checkpoints, SaveOnSigterm

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer, checkpoints = torch.optim.SGD(model.parameters(), lr=0), Checkpoints()
step, _ = checkpoints.load() or (0, {})
with (
    SaveOnSigterm(lambda: checkpoints.save(step, {})),
    (Path.home() / "steps").open("a", buffering=1) as steps,
):
    while True:
        time.sleep(0.1)
        if (hang := Path.home() / "hang").exists():
            hang.unlink()
            time.sleep(3600)
        model(torch.ones(64)).sum().backward()
        optimizer.step()
        step += 1
        steps.write(json.dumps({"step": step, "hosts": dist.get_world_size(), "at": time.time()}) + "\n")
        if step % 150 == 0:
            checkpoints.save(step, {})
