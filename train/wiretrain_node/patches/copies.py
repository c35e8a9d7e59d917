"""An optimizer with its own copy of the weights may write that over what an outer step has brought."""

from __future__ import annotations

from torch import Tensor
from torch.optim import Optimizer

from .events import refuse, tell


def check_for_copies(optimizer: Optimizer, setting: str) -> None:
    """Call it after the first step. A copy in the state may be only a statistic, so it gets a warning."""
    name = type(optimizer).__name__
    if getattr(optimizer, "master_weights", False):
        refuse(f"{setting} does not work with the master weights of {name}. Set master_weights=False.")
    stepped = [each for each in optimizer.state if isinstance(each, Tensor)]
    if not stepped:
        return
    largest = max(stepped, key=Tensor.numel)
    weights = largest.detach()
    for key, kept in optimizer.state[largest].items():
        is_alike = isinstance(kept, Tensor) and kept.is_floating_point() and kept.shape == weights.shape
        if is_alike and (kept.to(weights.device) - weights).norm() < 0.1 * weights.norm():
            tell(
                warning=f"{name} keeps a copy of the weights as `{key}`. If it sets the model from that, as "
                f"Lookahead does, it undoes much of what {setting} brings from the other hosts."
            )
