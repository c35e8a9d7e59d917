"""A mean across hosts, on a thread of its own, while the caller goes on computing.

It always uses Gloo and host memory. The links that need DiLoCo are far slower than that, and a second NCCL
communicator at work beside the script's could deadlock with it.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from .outer import Terms, total
from .quantise import BLOCK, decode, encode
from .weights import gather

EXIT_WAIT_SECONDS = 30


class Hosts:
    """The group of each host's workers, and the group of all local rank 0s. Every rank must create this."""

    def __init__(self, device: torch.device, timeout: timedelta | None) -> None:
        """As torchrun has placed the ranks. Without a launcher, each rank is a host."""
        own = os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK") or dist.get_rank()
        found: dict[int, list[int]] = {}
        for rank, (host,) in enumerate(gather([int(own)], device)):
            found.setdefault(host, []).append(rank)
        hosts = list(found.values())
        self.shares = [len(ranks) / dist.get_world_size() for ranks in hosts]
        self.own, _ = dist.new_subgroups_by_enumeration(hosts, timeout)  # type: ignore[no-untyped-call]
        self.across = dist.new_group([ranks[0] for ranks in hosts], timeout, backend="gloo")
        self.first_rank = next(ranks[0] for ranks in hosts if dist.get_rank() in ranks)


class Mean(NamedTuple):
    chunks: list[Terms]
    reports: list[list[float]]  # Each host's.
    seconds: float  # That the exchange took here.


class Exchange:
    """For local rank 0. Each host's weight in the mean is its share of the workers."""

    def __init__(self, hosts: Hosts) -> None:
        self._group, self._shares = hosts.across, hosts.shares
        self._errors: dict[int, Tensor] = {}  # The quantisation error of each chunk's last sum.
        self._queue: SimpleQueue[tuple[dict[int, Tensor], Tensor, Future[Mean]]] = SimpleQueue()
        self._last: list[Future[Mean]] = []
        # Not an executor, whose thread would keep a failed script alive.
        threading.Thread(target=self._serve, name="diloco", daemon=True).start()
        atexit.register(self._finish, os.getpid())

    def begin(self, chunks: dict[int, Tensor], report: Sequence[float]) -> Future[Mean]:
        """`chunks` holds quantised deltas by where they start."""
        future: Future[Mean] = Future()
        self._last = [future]
        self._queue.put((chunks, torch.tensor(report, device="cpu"), future))
        return future

    def _serve(self) -> None:
        while True:
            chunks, report, future = self._queue.get()
            try:
                future.set_result(self._mean(chunks, report))
            except Exception as error:
                future.set_exception(error)

    def _finish(self, pid: int) -> None:
        """Unless the script has failed, complete the last exchange, which slower hosts still wait for."""
        if os.getpid() == pid and not hasattr(sys, "last_value"):
            wait(self._last, EXIT_WAIT_SECONDS)

    def _mean(self, chunks: dict[int, Tensor], report: Tensor) -> Mean:
        began = time.perf_counter()
        if len(self._shares) <= 2:
            means = [list(zip(deltas, self._shares)) for deltas in self._gather(list(chunks.values()))]
        else:
            # Each host adds up one slice, and so sends less than twice its delta in a fleet of any size.
            sums = self._gather(self._sum_slices(chunks))
            means = [[(torch.cat(slices), 1.0)] for slices in sums]
        # The reports go last and act as a barrier, so the seconds are those of the slowest link.
        (reports,) = self._gather([report])
        return Mean(list(means), [each.tolist() for each in reports], time.perf_counter() - began)

    def _sum_slices(self, chunks: dict[int, Tensor]) -> list[Tensor]:
        transfers: list[tuple[int, Tensor, Any]] = []
        for start, delta in chunks.items():
            padded = F.pad(delta, (0, 0, 0, -len(delta) % len(self._shares)))
            slices = torch.empty_like(padded)
            transfers.append((start, slices, self._group.alltoall_base(slices, padded, [], [])))
        sums = []
        for start, slices, transfer in transfers:
            transfer.wait()
            exact = total(list(zip(slices.chunk(len(self._shares)), self._shares)), slices.device)
            exact += self._errors.get(start, 0)
            sums.append(encode(exact, bits=8 * (slices.size(1) - 4) // BLOCK))
            self._errors[start] = exact.sub_(decode(sums[-1]))
        return sums

    def _gather(self, tensors: list[Tensor]) -> list[list[Tensor]]:
        """Through the group's own methods, which still work once the script has destroyed its groups."""
        found = [[torch.empty_like(tensor) for _ in self._shares] for tensor in tensors]
        for transfer in [self._group.allgather([each], [own]) for each, own in zip(found, tensors)]:
            transfer.wait()
        return found
