"""Notices when training takes back the outer steps, as an optimizer with master weights does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .shards import shard_of

UNDONE = (
    "each optimizer step takes back what DiLoCo has brought from the other hosts, so each would train alone. "
    "The optimizer probably sets the model from master weights or other copies. Keep the model itself in "
    "fp32 under autocast, and step its own parameters."
)
SAMPLE, IN_A_ROW = 4096, 3


class Witness:
    """Follows a sample of the largest trained tensor."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensor = max(tensors, key=lambda tensor: (tensor.requires_grad, tensor.numel()))
        self._around: tuple[Tensor, Tensor] | None = None  # Before and after the last outer step.
        self._undone = 0

    @contextmanager
    def outer_step(self) -> Iterator[None]:
        before = self._sample()
        yield
        if not torch.equal(before, after := self._sample()):
            self._around = before, after

    def is_undone(self) -> bool:
        """Call it after each step of training."""
        if self._around:
            (before, after), now = self._around, self._sample()
            distances = (now - torch.stack([before, after])).mul_(before != after).norm(dim=1)
            from_before, from_after = distances.tolist()
            if from_after:  # Otherwise the optimizer has not stepped yet.
                self._around, self._undone = None, self._undone + 1 if from_before < from_after / 2 else 0
        return self._undone >= IN_A_ROW

    def _sample(self) -> Tensor:
        numbers = shard_of(self._tensor).numbers
        return numbers.reshape(-1)[:: numbers.numel() // SAMPLE | 1].to(torch.float32, copy=True)
