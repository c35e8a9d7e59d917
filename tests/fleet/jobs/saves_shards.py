"""Saves with torch.distributed.checkpoint, which leaves each rank's shard on its own host."""

import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

dist.init_process_group("gloo")
folder, whole = Path("/job/output/shards"), torch.arange(6000.0)
state = {
    "weights": distribute_tensor(whole.clone(), init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(0)])
}
step = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
if step:
    dcp.load(state, checkpoint_id=folder / str(step))
    assert torch.equal(state["weights"].full_tensor(), whole + step)
print(f"rank {dist.get_rank()} of {dist.get_world_size()} starts at step {step}")
for _ in range(200):
    step += 1
    state["weights"] += 1
    dcp.save(state, checkpoint_id=folder / str(step))
    time.sleep(4)
dist.destroy_process_group()
