"""All-reduces 32 MiB once to warm up, then for some seconds, and writes how long each took.

An argument names one of the other METHODS, which show what limits the all-reduce.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

SECONDS = 12  # Longer than BBR's cycle, in which it slows down once to measure the round trip.


def one_way(values: torch.Tensor) -> None:
    """One message to rank 0, whose times count."""
    if dist.get_rank():
        dist.send(values, 0)
    else:
        dist.recv(values, 1)


def both_ways(values: torch.Tensor) -> None:
    """An all-reduce's bytes, as one message in each direction."""
    peer = 1 - dist.get_rank()
    # Receiving comes first, so that the notice of it does not wait behind the data.
    calls = [dist.P2POp(dist.irecv, torch.empty_like(values), peer), dist.P2POp(dist.isend, values, peer)]
    for transfer in dist.batch_isend_irecv(calls):
        transfer.wait()
    dist.barrier()


METHODS: dict[str, Callable[[torch.Tensor], object]] = {
    "plain": dist.all_reduce,
    "one-way": one_way,
    "both-ways": both_ways,
}
method = METHODS[sys.argv[1] if sys.argv[1:] else "plain"]

torch.set_num_threads(1)
dist.init_process_group("gloo")
values = torch.zeros(8 << 20)
dist.all_reduce(values)
took: list[float] = []
enough = torch.tensor(0)
while not enough:
    began = time.perf_counter()
    method(values)
    took.append(time.perf_counter() - began)
    dist.broadcast(enough.fill_(sum(took) > SECONDS), 0)
output = Path(os.environ.get("WIRETRAIN_OUTPUT_DIR", "output"))
output.mkdir(exist_ok=True)
lines = (json.dumps({"seconds": seconds, "bytes": values.nbytes}) + "\n" for seconds in took)
(output / "metrics.jsonl").write_text("".join(lines))
dist.destroy_process_group()
