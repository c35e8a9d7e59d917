"""Like PyTorch's tutorial for several nodes: rank 0 writes over one file, and all load it if it is there."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
step = torch.load("snapshot.pt")["step"] if os.path.exists("snapshot.pt") else 0
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
print(f"starts at step {step}")
while step < 400:
    time.sleep(0.05)
    dist.barrier()
    optimizer.step()
    step += 1
    if step % 5 == 0 and dist.get_rank() == 0:
        torch.save({"step": step, "weights": torch.full((2_000_000,), float(step))}, "snapshot.pt")
print("ends with", step)
