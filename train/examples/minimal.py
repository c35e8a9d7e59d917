"""The smallest useful DDP job: fit a line, and show that every rank ends with the same weights.

Run it alone with `python minimal.py`, or with `torchrun --nproc_per_node=2 minimal.py`.
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 50
BATCH_SIZE = 64
FEATURES = 16


def main() -> None:
    if torch.cuda.is_available():
        backend, device = "nccl", torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    else:
        backend, device = "gloo", torch.device("cpu")

    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:  # Without torchrun, a world of one keeps the rest of the script the same.
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    rank = dist.get_rank()
    say(f"rank {rank} of {dist.get_world_size()} on {device} with {backend}")

    torch.manual_seed(0)
    truth = torch.randn(FEATURES, 1).to(device)
    model = nn.Linear(FEATURES, 1).to(device)
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    torch.manual_seed(1 + rank)  # Ranks see different data, so only DDP keeps their weights equal.
    for step in range(1, STEPS + 1):
        inputs = torch.randn(BATCH_SIZE, FEATURES, device=device)
        loss = (ddp(inputs) - inputs @ truth).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step == 1 or step % 10 == 0):
            say(f"step {step}/{STEPS}  loss {loss.item():.6f}")

    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    if rank == 0:
        output = Path(os.environ.get("WIRETRAIN_OUTPUT_DIR", "output"))
        output.mkdir(parents=True, exist_ok=True)
        torch.save(weights, output / "model.pt")

    raw = torch.cat([tensor.flatten() for tensor in weights.values()]).view(torch.uint8)
    say(f"rank {rank} weights sha256 {hashlib.sha256(bytes(raw.tolist())).hexdigest()}")
    dist.destroy_process_group()
    # Gloo's threads need the GIL to let go of the last all-reduce, and abort the process if Python is
    # ending by then. torch has no way to wait for them.
    time.sleep(0.25)


def say(line: str) -> None:
    # print() writes the newline separately, which lets the lines of two ranks run together.
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


if __name__ == "__main__":
    main()
