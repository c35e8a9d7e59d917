"""FSDP2 with async_save, as PyTorch's recipe has it. Every weight equals the number of its step."""

import shutil
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(1024, 1024, bias=False), mesh=dist.init_device_mesh("cpu", (2,)))
torch.nn.init.zeros_(model.weight)
optimizer, group = torch.optim.SGD(model.parameters(), lr=1), dist.new_group(backend="gloo")
state, saving = {"model": model.state_dict(), "step": 0}, None
if sys.argv[1:]:
    dcp.load(state, checkpoint_id=sys.argv[1])
    assert (model.weight.full_tensor() == state["step"]).all()
print(f"starts at step {state['step']}")
for step in range(state["step"] + 1, 751):
    time.sleep(0.05)
    (-model(torch.ones(1024)).sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 30 == 0:
        if saving:
            saving.result()
        if dist.get_rank() == 0:
            for old in sorted(Path("out").glob("step-*"))[:-2]:
                shutil.rmtree(old)
        state = {"model": model.state_dict(), "step": step}
        saving = dcp.async_save(state, checkpoint_id=f"out/step-{step:03d}", process_group=group)
if saving:
    saving.result()
print("ends with", model.weight.full_tensor().mean().item())
dist.destroy_process_group()
