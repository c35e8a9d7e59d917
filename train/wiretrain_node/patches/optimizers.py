"""What DiLoCo and islands read from a script's optimizers."""

from __future__ import annotations

import os
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from .events import tell


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def steps_before(optimizers: Iterable[Optimizer]) -> int | None:
    """Call it after the first step, which a GradScaler may have skipped. None if they count none, as SGD."""
    states = (state for optimizer in optimizers for state in list(optimizer.state.values())[:1])
    return max((max(0, int(state["step"]) - 1) for state in states if "step" in state), default=None)


def has_checkpoint() -> bool:
    return os.environ.get("WIRETRAIN_RESUMES") == "1"


def warn_of_copies(optimizer: Optimizer, setting: str) -> None:
    """Call it after the first step. The engine refuses only an optimizer that undoes whole outer steps."""
    stepped = [each for each in optimizer.state if isinstance(each, Tensor)]
    if not stepped:
        return
    largest = max(stepped, key=Tensor.numel)
    weights = largest.detach()
    for key, kept in optimizer.state[largest].items():
        # A subclass, such as torchao's quantised state, may lack these operations.
        is_alike = (
            type(kept) is type(weights) is Tensor and kept.is_floating_point() and kept.shape == weights.shape
        )
        if is_alike and (kept.to(weights.device) - weights).norm() < 0.1 * weights.norm():
            tell(
                warning=f"{type(optimizer).__name__} keeps a copy of the weights as `{key}`. If it sets the "
                f"model from that, as Lookahead does, it undoes much of what {setting} brings from the other "
                "hosts."
            )
