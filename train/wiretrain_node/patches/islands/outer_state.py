"""The shared weights as one island has them, and how far its own model has moved from them."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from wiretrain_torch.outer import UNCHANGED_SCRIPT, Outer, split
from wiretrain_torch.quantise import BLOCK, decode
from wiretrain_torch.weights import Weights

CPU = torch.device("cpu")


class OuterState:
    """Only `update` and `settle` touch a model that trains, and they are for the thread that trains it."""

    def __init__(self, weights: Weights, bits: int) -> None:
        self._weights, self._bits, self._spans = weights, bits, split(weights.count, 1)[0]
        self._outer = Outer(weights, UNCHANGED_SCRIPT, CPU)
        self._owed: Tensor | None = None  # What outer steps have yet to add to the model.
        self.replaces = False  # The model is to become the shared weights.

    @property
    def state(self) -> Tensor:
        return torch.stack([self._outer.shared, self._outer.velocity])

    def blank_state(self) -> Tensor:
        return torch.empty(2, self._weights.count, dtype=torch.float32, device=CPU)

    def blank_delta(self) -> Tensor:
        rows = -(-self._weights.count // BLOCK)
        return torch.empty(rows, BLOCK * self._bits // 8 + 4, dtype=torch.uint8, device=CPU)

    def initialise(self) -> None:
        self._outer.rebase()
        self._outer.velocity.zero_()

    def take(self, state: Tensor) -> None:
        self._outer.shared, self._outer.velocity = state
        self.replaces = True

    def update(self) -> tuple[Tensor, float]:
        """Its quantised delta and its size. What rounding leaves out stays in the model, for the next."""
        sent = (self._outer.send(span, self._bits) for span in self._spans)
        parts, squares = zip(*((each.quantised, each.squares) for each in sent))
        return torch.cat(parts), float(sum(squares) ** 0.5)

    def step(
        self, deltas: Mapping[str, Tensor], weights: Mapping[str, float], own: str, progress: int
    ) -> None:
        if self._owed is None:
            self._owed = torch.zeros_like(self._outer.shared)
        for span in self._spans:
            rows = slice(span.start // BLOCK, -(-span.stop // BLOCK))
            mean = [(deltas[host][rows], weights[host]) for host in sorted(weights)]
            descent = self._outer.descent(span, mean, CPU, plain=progress <= UNCHANGED_SCRIPT.warmup)
            self._outer.shared[span] -= descent
            self._owed[span] -= descent
            if own in weights:  # That much of its own move is in the shared weights now.
                self._owed[span] += decode(deltas[own][rows])[: len(descent)]

    def settle(self) -> bool:
        """Bring the model up to date, and return whether that has changed it."""
        outer, owed, replaces = self._outer, self._owed, self.replaces
        if not replaces and owed is None:
            return False
        for span in self._spans:
            if replaces:
                outer.write(span, outer.shared[span])
            elif owed is not None:
                outer.write(span, outer.read(span).add_(owed[span].to(self._weights.device)))
        self._owed, self.replaces = None, False
        return True
