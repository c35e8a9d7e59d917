"""A stand-in for a user's script, written for GPUs and with no knowledge of wiretrain: STEPS FOLDER."""

import hashlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

WIDTH = 512

steps, folder = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("nccl")
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}")
torch.cuda.set_device(device)
rank = dist.get_rank()
print(f"rank {rank} of {dist.get_world_size()} on {device} with {dist.get_backend()}")

torch.manual_seed(rank)  # Different first weights and data, so only NCCL can make the ranks agree.
model = torch.nn.Linear(WIDTH, WIDTH, bias=False).to(device)
ddp = DistributedDataParallel(model, device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(steps):
    optimizer.zero_grad()
    ddp(torch.randn(32, WIDTH, device=device)).square().mean().backward()
    optimizer.step()

weight = model.weight.detach().cpu()
if rank == 0:
    folder.mkdir(parents=True, exist_ok=True)
    torch.save({"weight": weight}, folder / "model.pt")
print(f"rank {rank} weights sha256 {hashlib.sha256(repr(weight.tolist()).encode()).hexdigest()}")
dist.destroy_process_group()
