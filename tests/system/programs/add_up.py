"""A worker that does one all-reduce. The argument is how many seconds it waits for the others."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=timedelta(seconds=int(sys.argv[1])))
total = torch.ones((), dtype=torch.int64)
dist.all_reduce(total)
print(f"rank {dist.get_rank()} counted {total.item()} workers")
dist.destroy_process_group()
