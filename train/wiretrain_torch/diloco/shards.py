"""Where a worker's own numbers lie in a tensor, which FSDP2 or tensor parallelism may have sharded."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Shard(NamedTuple):
    numbers: Tensor  # Autograd does not see a change of them.
    offsets: tuple[int, ...]
    is_first: bool  # Of the workers that hold these numbers of a sharded tensor.

    def overlap(self, rows: Tensor, first_row: int) -> tuple[Tensor, Tensor]:
        """Views of the same numbers: in these rows of the whole tensor, and in this shard."""
        top, *others = self.offsets
        start = max(top, first_row)
        stop = max(start, min(top + len(self.numbers), first_row + len(rows)))
        columns = (slice(at, at + size) for at, size in zip(others, self.numbers.shape[1:]))
        return rows[(slice(start - first_row, stop - first_row), *columns)], self.numbers[
            start - top : stop - top
        ]


def is_sharded(tensor: Tensor) -> bool:
    """By its attribute, as importing DTensor takes long."""
    return hasattr(tensor, "device_mesh")


def shard_of(tensor: Any) -> Shard:
    numbers, offsets, is_first = tensor.data, (), False
    if is_sharded(tensor):
        (chunk,) = tensor.__create_chunk_list__()
        numbers, offsets = tensor.to_local().data, tuple(chunk.offsets)
        places = zip(tensor.placements, tensor.device_mesh.get_coordinate())
        is_first = not any(placement.is_replicate() and index for placement, index in places)
    numbers = torch.view_as_real(numbers) if numbers.is_complex() else numbers
    return Shard(numbers if numbers.dim() else numbers.view(1), offsets or (0,), is_first)


def whole(tensor: Any) -> Tensor:
    """All workers that hold a shard of it must call this."""
    own = tensor.detach()
    return own.to(own.device_mesh.device_type).full_tensor() if is_sharded(own) else own  # type: ignore[no-any-return]


def reshard(model: nn.Module) -> None:
    """After an evaluation, FSDP2's modules may have whole copies in place of their parameters."""
    for module in model.modules() if hasattr(model, "reshard") else ():
        getattr(module, "reshard", lambda: None)()
