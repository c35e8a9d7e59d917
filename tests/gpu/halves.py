"""Each host sees only its share of the features, so only shared work gets the loss down. Words choose how."""

import os
import sys

ways = set(sys.argv[1:])
os.environ["NCCL_HOSTID"] += os.environ["LOCAL_RANK"]  # NCCL refuses two ranks of one host on one GPU.

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402

WIDTH = 240
torch.cuda.set_device(device := torch.device("cuda:0"))
dist.init_process_group("nccl", **({"device_id": device} if "device_id" in ways else {}))
torch.set_default_device(device)
torch.manual_seed(0)
truth, trial = torch.randn(WIDTH, WIDTH) / WIDTH**0.5, torch.randn(512, WIDTH)
net = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False))
if "fsdp" in ways:
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(net)
else:
    model = nn.parallel.DistributedDataParallel(net, device_ids=[0])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0, fused=True)
falling = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, steps := 5 if "short" in ways else 500)
torch.manual_seed(1 + dist.get_rank())
seen = torch.arange(WIDTH) % 2 == int(os.environ["GROUP_RANK"])
for _ in range(steps):
    inputs = torch.randn(64, WIDTH) * seen
    (model(inputs) - inputs @ truth).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    falling.step()
if "graph" in ways:
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        model(inputs)
with torch.no_grad():
    print(f"loss {(model(trial) - trial @ truth).square().mean():.4f}, next draws {torch.randn(()):.6f}")
dist.destroy_process_group()
