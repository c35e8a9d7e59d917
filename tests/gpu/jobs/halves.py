"""Each host sees only its share of the features, so only shared work gets the loss down. Words choose how."""

import ctypes
import os
import sys
import threading

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 240
ways, on_gpu = set(sys.argv[1:]), torch.cuda.is_available()
os.environ["NCCL_HOSTID"] += os.environ["LOCAL_RANK"]  # NCCL refuses two ranks of one host on one GPU.
device = torch.device("cuda:0" if on_gpu else "cpu")
dist.init_process_group(
    "nccl" if on_gpu else "gloo", device_id=device if on_gpu and "device_id" in ways else None
)
torch.set_default_device(device)
print(f"attempt {os.getenv('WIRETRAIN_ATTEMPT')} in process {os.getpid()} on {device}")


def go_wrong():
    if "killed" in ways:
        os.kill(os.getpid(), 9)
    if "asleep" in ways:
        threading.Event().wait()
    if "split" in ways:  # No other rank takes part.
        dist.new_group()
    if "kernel" in ways and on_gpu:
        torch.cuda._sleep(1 << 50)
        torch.cuda.synchronize()
    elif "kernel" in ways:  # A stand-in for that wait.
        libc, lock = ctypes.CDLL(None), ctypes.byref(ctypes.c_int())
        libc.pthread_spin_init(lock, 0)
        while True:
            libc.pthread_spin_lock(lock)


torch.manual_seed(0)
truth, trial = torch.randn(WIDTH, WIDTH) / WIDTH**0.5, torch.randn(512, WIDTH)
net = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False))
if "fsdp" in ways:
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(net)
else:
    model = nn.parallel.DistributedDataParallel(net, device_ids=[0] if on_gpu else None)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0, fused=True)
falling = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, steps := 5 if "short" in ways else 500)
torch.manual_seed(1 + dist.get_rank())
seen = torch.arange(WIDTH) % 2 == int(os.getenv("WIRETRAIN_ISLAND", os.environ["GROUP_RANK"]))
for step in range(steps):
    if step == 100 and dist.get_rank() == 3 and os.getenv("WIRETRAIN_ATTEMPT") == "1":
        go_wrong()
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
