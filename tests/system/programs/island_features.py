"""Scripts that islands must train as one, by the word in the arguments. Each ends by saying what it holds."""

import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

island, WIDTH = int(os.environ["WIRETRAIN_ISLAND"]), 16
torch.set_num_threads(1)
dist.init_process_group("gloo")
truth = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)) / 4
own_half = (torch.arange(WIDTH) % 2 == island).float()


def error_of(model, inputs):
    return (model(inputs) - inputs @ truth).square().mean()


def learn(name, model, optimizer):
    """Each island sees half of the features, so neither can learn the whole map alone."""
    has_learnt = False
    while not is_told(name):
        error_of(model, torch.randn(32, WIDTH) * own_half).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            if error_of(model, torch.eye(WIDTH) * 4) < 0.05 and not has_learnt:
                has_learnt = True
                print(f"has learnt {name}")
        time.sleep(0.01)


def is_told(name):
    dist.broadcast(told := torch.tensor(int(Path(name).exists())), 0)
    return told


def frozen():
    """Without a seed, each island draws another first layer."""
    model = nn.Sequential(nn.Linear(WIDTH, 64, bias=False), nn.Linear(64, WIDTH, bias=False))
    model.register_buffer("drawn", torch.randperm(100))
    model[0].requires_grad_(False)
    learn(
        "head",
        nn.parallel.DistributedDataParallel(model),
        optimizer := torch.optim.SGD(model[1].parameters(), 1),
    )
    print("holds", model[0].weight.sum().item(), model.drawn[:5].tolist())

    model.requires_grad_(True)
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})
    truth.neg_()
    learn("body", nn.parallel.DistributedDataParallel(model), optimizer)

    second = nn.parallel.DistributedDataParallel(nn.Linear(WIDTH, WIDTH))
    learn("second", second, torch.optim.SGD(second.parameters(), 0.5))


def sharded():
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, 33, bias=False), nn.Linear(33, WIDTH, bias=False))
    for each in (*model, model):
        fully_shard(each)
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.1)
    get_state_dict(model, optimizer)  # As before dcp.load. It steps the optimizer.
    assert not any(thread.name == "islands" for thread in threading.enumerate())
    learn("shards", model, optimizer)


def gan():
    torch.manual_seed(0)
    maker, judge = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (maker, judge)]
    for step in range(10**5):
        noise = torch.randn(8, 4)
        for sign, optimizer in zip((-1, 1), optimizers, strict=True):
            optimizer.zero_grad()
            (sign * judge(maker(noise)).tanh().mean()).backward()
            optimizer.step()
        if step == 20:
            print("draws", noise.sum().item())
        if is_told("gan"):
            break
        time.sleep(0.01)


globals()[sys.argv[1]]()
dist.destroy_process_group()
