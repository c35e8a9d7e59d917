"""Uses its checkpoint folder in the ways of scripts that were written for one shared disk."""

import glob
import os
import pickle
import shutil
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, out = dist.get_rank(), Path("shared")
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
assert pickle.loads(pickle.dumps(open)) is open
for step in range(1, 6):
    optimizer.step()
    if rank == 0:
        os.makedirs(out / "tmp")
    dist.barrier()
    torch.save(torch.full((500_000,), 10.0 * step + rank), out / f"tmp/shard-{rank}.pt")
    dist.barrier()
    if rank == 0:
        os.rename(out / "tmp", out / f"step-{step}")
        for old in sorted(glob.glob("shared/step-*"))[:-2]:
            shutil.rmtree(old)
        torch.save(step, "shared/best.pt")
        (out / "latest").unlink(missing_ok=True)
        (out / "latest").symlink_to(f"step-{step}")
    dist.barrier()
    assert os.path.isfile("shared/best.pt")
    assert torch.load("shared/best.pt") == step
    shards = [torch.load(path, mmap=True)[0].item() for path in sorted((out / "latest").glob("*.pt"))]
    assert shards == [10 * step, 10 * step + 1], shards
    assert sorted(entry.name for entry in os.scandir(out / f"step-{step}")) == ["shard-0.pt", "shard-1.pt"]
    assert sorted(glob.glob("shared/step-*")) == [f"shared/step-{n}" for n in (step - 1, step) if n]
    assert not (out / "absent").exists()
    dist.barrier()
dist.destroy_process_group()
