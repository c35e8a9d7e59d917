"""Finds the tensors that differ between ranks, and makes them the same."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..world import gather, worlds_device
from .shards import is_sharded, shard_of, whole

CHUNK = 2**22


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """They are computed where the tensors lie, and are the same on every kind of device."""
    sums = [_checksum(whole(tensor)) for tensor in tensors]
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []


def digest_of_shapes(tensors: Iterable[Tensor]) -> int:
    return zlib.crc32(repr([(tuple(tensor.shape), tensor.dtype) for tensor in tensors]).encode())


def differing(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those that are not the same on all ranks."""
    sums = zip(*gather(checksums(tensors), tensors)) if tensors else ()
    return [tensor for tensor, found in zip(tensors, sums) if len(set(found)) > 1]


def take_from_rank_0(tensors: Sequence[Tensor]) -> None:
    """Only what differs is sent, so hosts that have loaded the same weights do not wait for the link."""
    first, *others = gather([digest_of_shapes(tensors)], tensors)
    if odd := [rank for rank, other in enumerate(others, 1) if other != first]:
        raise RuntimeError(f"The model of rank {odd[0]} has other shapes or types than that of rank 0.")
    wanted, device = differing(tensors), worlds_device(tensors)
    # Many at once, since one after the other each would cost a round trip.
    while wanted:
        batch: list[tuple[Tensor, Tensor]] = []
        while wanted and sum(copy.numel() for _, copy in batch) < 8 * CHUNK:
            batch.append((tensor := wanted.pop(), whole(tensor).contiguous().to(device)))
        for transfer in [dist.broadcast(copy, 0, async_op=True) for _, copy in batch]:
            transfer.wait()
        for tensor, copy in batch:
            source, target = shard_of(tensor).overlap(copy, 0) if is_sharded(tensor) else (copy, tensor.data)
            target.copy_(source)


def _checksum(tensor: Tensor) -> Tensor:
    words = (
        tensor.contiguous()
        .view(-1)
        .view({1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32))
    )
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for chunk in torch.split(words, CHUNK):  # A sum of running sums depends on the order too.
        total = total * 31 + chunk.cumsum(0, dtype=torch.int64).sum()
    return total
