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
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from .codes import BLOCK, decode, encode
from .outer import Terms, total
from .weights import gather

PARTING_SECONDS = 30
T = TypeVar("T")


class Hosts:
    """The groups of each host's workers and of their speakers. Every rank must create this."""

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
        self.speaker = next(ranks[0] for ranks in hosts if dist.get_rank() in ranks)


class Errands(Generic[T]):
    """Runs functions in turn on one thread. An executor's would keep a failed script alive."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], T], Future[T]]] = SimpleQueue()
        self._last: list[Future[T]] = []
        threading.Thread(target=_serve, args=(self._queue,), name="diloco", daemon=True).start()
        atexit.register(_part, self._last, os.getpid())

    def submit(self, errand: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._last[:] = [future]
        self._queue.put((errand, future))
        return future


def _serve(queue: SimpleQueue[tuple[Callable[[], T], Future[T]]]) -> None:
    while True:
        errand, future = queue.get()
        try:
            future.set_result(errand())
        except Exception as error:
            future.set_exception(error)


def _part(last: list[Future[T]], pid: int) -> None:
    """A peer that is some steps behind still needs this host's sockets."""
    if os.getpid() == pid and not hasattr(sys, "last_value"):
        wait(last, PARTING_SECONDS)


class Mean(NamedTuple):
    chunks: list[Terms]
    notes: list[list[float]]  # Each host's.
    seconds: float  # That the exchange took here.


class Exchange:
    """For a host's speaker. Hosts are weighed by their workers."""

    def __init__(self, hosts: Hosts) -> None:
        self._group, self._shares = hosts.across, hosts.shares
        self._errands: Errands[Mean] = Errands()
        self._left_out: dict[int, Tensor] = {}  # By the rounding of each chunk's last sum.

    def begin(self, chunks: dict[int, Tensor], note: Sequence[float]) -> Future[Mean]:
        """`chunks` holds codes by where they start."""
        return self._errands.submit(partial(self._mean, chunks, torch.tensor(note, device="cpu")))

    def _mean(self, chunks: dict[int, Tensor], note: Tensor) -> Mean:
        began = time.perf_counter()
        if len(self._shares) <= 2:
            means = [list(zip(codes, self._shares)) for codes in self._gather(list(chunks.values()))]
        else:
            # Each host adds up one slice, and so sends less than twice its codes in a fleet of any size.
            sums = self._gather(self._sum_slices(chunks))
            means = [[(torch.cat(slices), 1.0)] for slices in sums]
        # Last, so that no host is done before all have their codes. So the seconds are the slowest link's.
        (notes,) = self._gather([note])
        return Mean(list(means), [each.tolist() for each in notes], time.perf_counter() - began)

    def _sum_slices(self, chunks: dict[int, Tensor]) -> list[Tensor]:
        transfers: list[tuple[int, Tensor, Any]] = []
        for start, codes in chunks.items():
            padded = F.pad(codes, (0, 0, 0, -len(codes) % len(self._shares)))
            slices = torch.empty_like(padded)
            transfers.append((start, slices, self._group.alltoall_base(slices, padded, [], [])))
        sums = []
        for start, slices, transfer in transfers:
            transfer.wait()
            exact = total(list(zip(slices.chunk(len(self._shares)), self._shares)), slices.device)
            exact += self._left_out.get(start, 0)
            sums.append(encode(exact, bits=8 * (slices.size(1) - 4) // BLOCK))
            self._left_out[start] = exact.sub_(decode(sums[-1]))
        return sums

    def _gather(self, tensors: list[Tensor]) -> list[list[Tensor]]:
        """Through the group's own methods, which still work once the script has destroyed its groups."""
        found = [[torch.empty_like(tensor) for _ in self._shares] for tensor in tensors]
        for transfer in [self._group.allgather([each], [own]) for each, own in zip(found, tensors)]:
            transfer.wait()
        return found
