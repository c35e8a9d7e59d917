"""The outer step's arithmetic, for one piece.

The hosts' moves partly cancel, so their mean is stretched to the length that each had. In a hidden matrix,
all directions of the mean then get the same weight, an idea from IsoLoCo. Nesterov's method does the rest.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .layout import Piece
from .quantise import TINY

# A Newton-Schulz iteration that lifts small singular values fast, with the coefficients of Muon (Jordan et
# al., 2024). It leaves them between 0.7 and 1.2.
ITERATIONS, COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)


class Rule(NamedTuple):
    lr: float = 1.0
    momentum: float = 0.5
    stretches: bool = True
    flattens: bool = True


MEAN = Rule(momentum=0, stretches=False, flattens=False)


def rule_for(trained: Sequence[Tensor], models: Iterable[nn.Module]) -> Rule:
    """Call it once their optimizer exists."""
    whole = sum(each.numel() for model in models for each in model.parameters())
    if (
        2 * sum(each.numel() for each in trained) < whole
    ):  # An adapter, such as LoRA, overshoots with momentum.
        return Rule(momentum=0)
    # Muon's moves are flat already, and as long as is good for them.
    return Rule(stretches=False, flattens=False) if _has_muon(trained) else Rule()


def _has_muon(tensors: Sequence[Tensor]) -> bool:
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), Optimizer))
    groups = (
        group for each in optimizers if "muon" in type(each).__name__.lower() for group in each.param_groups
    )
    return not set(map(id, tensors)).isdisjoint(id(each) for group in groups for each in group["params"])


def lengths_of(piece: Piece, move: Tensor) -> Tensor:
    """Of each member's move."""
    return torch.cat([torch.linalg.vector_norm(stack.within(move), dim=1) for stack in piece.stacks])


def direction(piece: Piece, mean: Tensor, lengths: Tensor, rule: Rule) -> Tensor:
    """What stands in for the gradient. `lengths` has a row for each host, times its weight in the mean."""
    result, found = torch.zeros_like(mean), lengths_of(piece, mean)
    # No further than if the moves were unrelated. Opposite ones, as on unlike data, are meant to cancel.
    stretch = lengths.sum(0) / torch.maximum(found, torch.linalg.vector_norm(lengths, dim=0)).clamp_(min=TINY)
    counts = [len(stack.members) for stack in piece.stacks]
    for stack, factors in zip(piece.stacks, torch.split(stretch.unsqueeze(1), counts)):
        moves = stack.within(mean)
        if rule.flattens and stack.kind.is_hidden:
            moves = _flattened(torch.unflatten(moves, 1, (stack.kind.shape[0], -1))).flatten(1)
        stack.within(result).copy_(moves * factors if rule.stretches else moves)
    return result


def _flattened(matrices: Tensor) -> Tensor:
    """About each one's polar factor, with the length that it had."""
    if matrices.size(1) > matrices.size(2):
        return _flattened(matrices.mT).mT
    lengths, (a, b, c) = torch.linalg.matrix_norm(matrices, keepdim=True), COEFFICIENTS
    # In fp32, as each host computes it for itself. In bf16, unlike GPUs would differ by a fifth at low rank.
    x: Tensor = matrices / lengths.clamp(min=TINY)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mul_(lengths / torch.linalg.matrix_norm(x, keepdim=True).clamp_(min=TINY))
