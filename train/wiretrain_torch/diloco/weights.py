"""Moves the pieces of a model between a host's workers and each piece's owner. It never waits for the GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import Tensor

from .layout import Piece
from .shards import is_sharded, shard_of

Guard = Callable[[], AbstractContextManager[object]]


class Weights:
    """All workers of the `group` make the same calls. Without a group, this worker is alone."""

    def __init__(
        self, tensors: Sequence[Tensor], group: dist.ProcessGroup | None, lane_of: Callable[[Piece], int]
    ) -> None:
        """The lanes are dealt out among the workers."""
        self.tensors, self._group, self._lane_of = tensors, group, lane_of
        self._rank, self._workers = (group.rank(), group.size()) if group else (0, 1)
        self._is_sharded = any(map(is_sharded, tensors))
        self.device = device_of(tensors[0])

    def owns(self, piece: Piece) -> bool:
        return self._lane_of(piece) % self._workers == self._rank

    def read(self, piece: Piece) -> Tensor | None:
        """Its owner gets it, in fp32."""
        is_owner = self.owns(piece)
        if not (is_owner or self._is_sharded):
            return None
        flat = torch.zeros(piece.size, dtype=torch.float32, device=self.device)
        _copy(self._views(piece, flat, lambda tensor, is_first: is_first if is_sharded(tensor) else is_owner))
        if self._is_sharded and self._workers > 1:
            dist.reduce(flat, self._owner(piece), group=self._group)
        return flat if is_owner else None

    def write(self, piece: Piece, flat: Tensor) -> None:
        _copy([(own, view) for view, own in self._views(piece, flat, lambda *_: True)])

    def from_owner(self, piece: Piece, tensor: Tensor | None, *rows: int) -> Tensor:
        """Give all workers the owner's `tensor`, which has the piece's size as its last dimension."""
        if tensor is None:
            tensor = torch.empty((*rows, piece.size), dtype=torch.float32, device=self.device)
        if self._workers > 1:
            dist.broadcast(tensor, self._owner(piece), group=self._group)
        return tensor

    def _owner(self, piece: Piece) -> int:
        assert self._group
        return dist.get_global_rank(self._group, self._lane_of(piece) % self._workers)

    def _views(
        self, piece: Piece, flat: Tensor, counts: Callable[[Tensor, bool], bool]
    ) -> list[tuple[Tensor, Tensor]]:
        """Anew each time, as a script may give a parameter other memory."""
        views = []
        for stack in piece.stacks:
            for row, member in zip(stack.within(flat), stack.members):
                shard = shard_of(tensor := self.tensors[member.tensor])
                if counts(tensor, shard.is_first):
                    views.append(shard.overlap(row.view(stack.kind.shape), member.first_row))
        return views


def device_of(tensor: Tensor) -> torch.device:
    """On which it is computed. FSDP2 may keep it in host memory meanwhile."""
    if is_sharded(tensor) and tensor.device_mesh.device_type == "cuda":  # type: ignore[attr-defined]
        return torch.device("cuda", torch.cuda.current_device())
    return tensor.device


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Each target from its source. On a GPU, those of one type take one kernel."""
    by_type: dict[object, list[tuple[Tensor, Tensor]]] = {}
    for target, source in pairs:
        if target.numel():
            by_type.setdefault((target.dtype, source.dtype), []).append((target, source))
    for alike in by_type.values():
        torch._foreach_copy_([target for target, _ in alike], [source for _, source in alike])
