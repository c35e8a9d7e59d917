"""Uses what scripts under torchrun commonly use. Each part checks its own result."""

import multiprocessing
import os

import torch
import torch.distributed as dist
from torch.distributed import rpc
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader


def whereabouts():
    return os.environ["WIRETRAIN_HOST"]


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    other = 1 - rank

    total = torch.tensor(rank + 1)
    dist.all_reduce(total, group=dist.new_group([0, 1], backend="gloo"))
    assert total == 3
    print("passed: extra group")

    message = torch.tensor(42 if rank == 0 else 0)
    dist.send(message, other) if rank == 0 else dist.recv(message, other)
    assert message == 42
    print("passed: send and recv")

    # 96 MiB in one batch, more than Docker's default /dev/shm holds.
    batches = list(DataLoader([torch.ones(24 << 20)], num_workers=2))
    assert batches[0].shape == (1, 24 << 20)
    print("passed: DataLoader workers")

    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(whereabouts) == whereabouts()
    print("passed: spawn")

    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    model(torch.full((1, 4), float(rank))).sum().backward()
    assert torch.equal(model.module.weight.grad, torch.full((1, 4), 0.5))
    print("passed: DDP")

    doubled = torch.compile(lambda x: x.sin() * 2)(torch.ones(8))
    assert torch.allclose(doubled, torch.ones(8).sin() * 2)
    print("passed: compile")

    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2)
    assert rpc.rpc_sync(f"worker{other}", whereabouts) == f"node{other + 1}"
    rpc.shutdown()
    print("passed: rpc")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
