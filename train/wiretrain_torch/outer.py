"""DiLoCo's outer optimizer: Nesterov's method on the weights that the hosts share, a chunk at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .codes import BLOCK, decode, encode
from .weights import Weights

CHUNK = 2**20  # Numbers. The work on one takes about 30 MB of the model's device.

Terms = Sequence[tuple[Tensor, float]]  # Codes, each with its weight in a mean.


class Method(NamedTuple):
    lr: float
    momentum: float
    warmup: int  # Steps in which the outer step is a plain mean.
    # Of the steps that a host takes during an exchange. They have already undone some of what its result
    # corrects, so after a long exchange they would overshoot if all were kept.
    kept: float
    bits: int = 8


# Gentle, as the script's own learning rate was chosen for DDP.
UNCHANGED_SCRIPT = Method(lr=0.7, momentum=0.5, warmup=200, kept=1)


class Sent(NamedTuple):
    codes: Tensor  # Of how far this host had moved from the shared weights. On the CPU.
    owed: Tensor  # What `Outer.land` must know of that moment.
    squares: float  # The sum of the squares of that move.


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
        # What a model of 16 bits could not hold of the last write. If that counted as a move of its own,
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

    def send(self, span: slice, bits: int) -> Sent:
        moved = self._moved(span, self.shared[span].to(self._weights.device))
        codes, squares = encode(moved, bits), float(moved.dot(moved))
        owed = moved.mul_(1 - self._method.kept).sub_(decode(codes)[: len(moved)])
        return Sent(codes.cpu(), owed.to(self.shared.device), squares)

    def land(self, span: slice, mean: Terms, sent: Sent | None, *, plain: bool) -> Tensor:
        """Step the shared weights, and return those from which this host goes on.

        They keep its newer steps, and all that rounding left out of what it `sent`.
        """
        device, method = self._weights.device, self._method
        shared = self.shared[span].to(device)
        unsent = sent and self._moved(span, shared).mul_(method.kept).add_(sent.owed.to(device))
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
    (codes, weight), *others = terms
    result = decode(codes.to(device)).mul_(weight)
    for codes, weight in others:
        result.add_(decode(codes.to(device)), alpha=weight)
    return result
