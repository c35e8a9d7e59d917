"""DiLoCo's outer optimizer: Nesterov's method on the weights that the hosts share, a chunk at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .quantise import BLOCK, decode, encode
from .weights import Weights

CHUNK = 2**20  # Numbers. The work on one takes about 30 MB of the model's device.

Terms = Sequence[tuple[Tensor, float]]  # Quantised deltas, each with its weight in a mean.


class Method(NamedTuple):
    lr: float
    momentum: float
    warmup: int  # Steps in which the outer step is a plain mean.
    # The share that a host keeps of the steps that it took during an exchange. Those steps and the exchange
    # correct the same errors, so after a long exchange the weights would overshoot if all were kept.
    kept: float
    bits: int = 8


# Gentle, as the script's own learning rate was chosen for DDP.
UNCHANGED_SCRIPT = Method(lr=0.7, momentum=0.5, warmup=200, kept=1)


class Delta(NamedTuple):
    """How far this host had moved from the shared weights when an exchange began."""

    quantised: Tensor  # On the CPU.
    residual: Tensor  # With the later move, `Outer.apply` derives from it what the host has not sent.
    squares: float  # The sum of the squares of the delta.


def split(count: int, parts: int) -> list[list[slice]]:
    """Up to so many equal parts of whole blocks, each as its chunks."""
    size = -(-count // (parts * BLOCK)) * BLOCK
    bounds = [(start, min(start + size, count)) for start in range(0, count, size)]
    return [[slice(at, min(at + CHUNK, stop)) for at in range(start, stop, CHUNK)] for start, stop in bounds]


class Outer:
    def __init__(self, weights: Weights, method: Method, device: torch.device) -> None:
        """The state lies on `device`. The arithmetic is done where the model is."""
        self._weights, self._method = weights, method
        self.shared = torch.zeros(weights.count, dtype=torch.float32, device=device)
        self.velocity = torch.zeros_like(self.shared)
        # The rounding error of the last write to a 16-bit model. If it counted as the host's own progress,
        # each round would take back the small changes of the one before.
        is_coarse = any(parameter.element_size() < 4 for parameter in weights.parameters)
        self._remainder = torch.zeros_like(self.shared, dtype=torch.bfloat16) if is_coarse else None

    def read(self, span: slice) -> Tensor:
        values = self._weights.read(span)
        return values if self._remainder is None else values.add_(self._remainder[span].to(values.device))

    def write(self, span: slice, values: Tensor) -> None:
        self._weights.write(span, values)
        if self._remainder is not None:
            self._remainder[span] = self._weights.read(span).neg_().add_(values.to(self._weights.device))

    def rebase(self) -> None:
        """Take the model's weights as those that the hosts share."""
        if self._remainder is not None:
            self._remainder.zero_()
        for span in split(self._weights.count, 1)[0]:
            self.shared[span] = self._weights.read(span)

    def send(self, span: slice, bits: int) -> Delta:
        moved = self._moved(span, self.shared[span].to(self._weights.device))
        quantised, squares = encode(moved, bits), float(moved.dot(moved))
        residual = moved.mul_(1 - self._method.kept).sub_(decode(quantised)[: len(moved)])
        return Delta(quantised.cpu(), residual.to(self.shared.device), squares)

    def apply(self, span: slice, mean: Terms, sent: Delta | None, *, plain: bool) -> Tensor:
        """Step the shared weights, and return those from which this host goes on.

        Those keep its newer steps, and the quantisation error of what it `sent`.
        """
        device, method = self._weights.device, self._method
        shared = self.shared[span].to(device)
        unsent = sent and self._moved(span, shared).mul_(method.kept).add_(sent.residual.to(device))
        self.shared[span] = shared.sub_(self.descent(span, mean, device, plain=plain))
        return shared.clone() if unsent is None else unsent.neg_().add_(shared)

    def descent(self, span: slice, mean: Terms, device: torch.device, *, plain: bool) -> Tensor:
        """Step the velocity, and return what is to be taken from the shared weights."""
        method, descent = self._method, total(mean, device)[: span.stop - span.start]
        if not plain:
            velocity = self.velocity[span].to(device).mul_(method.momentum).add_(descent)
            descent.add_(velocity, alpha=method.momentum).mul_(method.lr)
            self.velocity[span] = velocity
        return descent

    def _moved(self, span: slice, shared: Tensor) -> Tensor:
        return self.read(span).neg_().add_(shared)


def total(terms: Terms, device: torch.device) -> Tensor:
    (quantised, weight), *others = terms
    result = decode(quantised.to(device)).mul_(weight)
    for quantised, weight in others:
        result.add_(decode(quantised.to(device)), alpha=weight)
    return result
