"""One lane's mean across the hosts of a torch world, on a thread of its own, while training goes on.

It always uses Gloo and host memory. The links that need DiLoCo are far slower than that, and a second NCCL
communicator at work beside the script's could deadlock with it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from .layout import Piece
from .outer import Mean, Outer, Update, mean_of, to_host, update_in
from .quantise import decode, encode

T = TypeVar("T")


class Lane:
    """Each host's weight in the mean is its share of the workers. Only tasks use the group."""

    def __init__(self, group: Any, shares: Sequence[float]) -> None:
        self._group, self._shares = group, shares
        self.errors: dict[int, Tensor] = {}  # The quantisation error of each piece's last sum.
        self._tasks: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        # Not an executor, whose thread would keep a failed script alive.
        threading.Thread(target=self._serve, name="diloco", daemon=True).start()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        self._tasks.put((task, future := Future[T]()))
        return future

    def close(self) -> None:
        self._tasks.put(None)

    def gather(self, numbers: Sequence[float]) -> list[list[float]]:
        own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        (found,) = self._gather([own], torch.empty_like)
        return [each.tolist() for each in found]

    def means(self, outer: Outer, updates: Mapping[Piece, Update], bits: int) -> dict[int, Mean]:
        def blank(like: Tensor) -> Tensor:
            return outer.blank(*like.shape, dtype=like.dtype)

        if len(self._shares) <= 2:
            found = zip(updates, self._gather([each.packet for each in updates.values()], blank))
            return {
                piece.number: mean_of(zip((update_in(each, piece) for each in packets), self._shares))
                for piece, packets in found
            }
        # Each host adds up one slice, and so sends less than twice its update in a fleet of any size.
        sums = self._sum_slices(outer, updates, bits, blank)
        wholes = [outer.blank(len(self._shares), *each.shape) for each in sums]
        transfers = [self._group.allgather([list(whole)], [own]) for whole, own in zip(wholes, sums)]
        lengths = self._gather([each.lengths for each in updates.values()], torch.empty_like)
        for transfer in transfers:
            transfer.wait()
        return {
            piece.number: Mean(
                [(whole.flatten(0, 1)[: len(own.quantised)], 1.0)], list(zip(each, self._shares))
            )
            for (piece, own), whole, each in zip(updates.items(), wholes, lengths)
        }

    def _sum_slices(
        self, outer: Outer, updates: Mapping[Piece, Update], bits: int, blank: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        transfers, sums, hosts = [], [], len(self._shares)
        for piece, update in updates.items():
            slices = blank(padded := F.pad(update.quantised, (0, 0, 0, -len(update.quantised) % hosts)))
            transfers.append((piece.number, slices, self._group.alltoall_base(slices, padded, [], [])))
        with outer.beside_training():
            for number, slices, transfer in transfers:
                transfer.wait()
                exact = outer.total(list(zip(slices.chunk(hosts), self._shares)))
                if number in self.errors:
                    exact.add_(outer.to_device(self.errors[number]))
                sums.append(to_host(quantised := encode(exact, bits)))
                self.errors[number] = to_host(exact.sub_(decode(quantised)))
        return sums

    def _gather(self, tensors: list[Tensor], blank: Callable[[Tensor], Tensor]) -> list[list[Tensor]]:
        found = [[blank(tensor) for _ in self._shares] for tensor in tensors]
        for transfer in [self._group.allgather([each], [own]) for each, own in zip(found, tensors)]:
            transfer.wait()
        return found

    def _serve(self) -> None:
        for task, future in iter(self._tasks.get, None):
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)
            del task, future  # They hold tensors.
