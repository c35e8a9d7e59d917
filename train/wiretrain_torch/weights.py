"""A model's weights as one long vector, and ways to compare them between ranks."""

from __future__ import annotations

import ctypes
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor


class Weights:
    """Reads and writes ranges of that vector. The whole of it is never made."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters, self.device = parameters, parameters[0].device
        self._starts = [0, *accumulate(_real(parameter).numel() for parameter in parameters)]
        self.count = self._starts[-1]

    def read(self, span: slice) -> Tensor:
        pieces = [tensor.reshape(-1)[part] for tensor, part in self._within(span)]
        return torch.cat([piece.to(self.device, torch.float32) for piece in pieces])

    def write(self, span: slice, values: Tensor) -> None:
        for tensor, part in self._within(span):
            flat, count = tensor.contiguous().view(-1), part.stop - part.start
            flat[part], values = values[:count], values[count:]
            if not tensor.is_contiguous():
                tensor.copy_(flat.view(tensor.shape))

    def _within(self, span: slice) -> Iterator[tuple[Tensor, slice]]:
        for index in range(bisect_right(self._starts, span.start) - 1, len(self.parameters)):
            start, stop = self._starts[index : index + 2]
            if start >= span.stop:
                return
            yield (
                _real(self.parameters[index]),
                slice(max(span.start - start, 0), min(span.stop, stop) - start),
            )


def checksum(tensor: Tensor) -> int:
    copy = tensor.detach().cpu().contiguous()
    size = copy.numel() * copy.element_size()
    # A tensor gives up its bytes only through numpy, which an image may lack.
    return zlib.crc32(memoryview((ctypes.c_char * size).from_address(copy.data_ptr()))) if size else 0


def gather(numbers: Sequence[int], device: torch.device) -> list[list[int]]:
    """Each rank's numbers. torch's collectives for objects need numpy, and unpickle what a peer sends."""
    own = torch.tensor(numbers, dtype=torch.int64, device=device)
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, own)
    return [each.tolist() for each in everyone]


def differing(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Those that are not the same on all ranks."""
    sums = zip(*gather([checksum(tensor) for tensor in tensors], device))
    return [tensor for tensor, found in zip(tensors, sums) if len(set(found)) > 1]


def take_from_rank_0(tensors: Sequence[Tensor], device: torch.device) -> None:
    """Only what differs is sent, so hosts that have loaded the same weights do not wait for the link."""
    shapes = zlib.crc32(repr([(tensor.shape, tensor.dtype) for tensor in tensors]).encode())
    first, *others = gather([shapes], device)
    if odd := [rank for rank, other in enumerate(others, 1) if other != first]:
        raise RuntimeError(f"The model of rank {odd[0]} has other shapes or types than that of rank 0.")
    wanted = differing(tensors, device) if tensors else []
    carried = [tensor.detach().contiguous() for tensor in wanted]
    # All at once, since one after the other each would cost a round trip.
    for transfer in [dist.broadcast(copy, 0, async_op=True) for copy in carried]:
        transfer.wait()
    for tensor, copy in zip(wanted, carried):
        tensor.data.copy_(copy)


def _real(parameter: Tensor) -> Tensor:
    return torch.view_as_real(parameter.data) if parameter.is_complex() else parameter.data
