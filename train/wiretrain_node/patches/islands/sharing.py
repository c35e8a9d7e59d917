"""Which of a script's parameters the islands share, and whether they can."""

from __future__ import annotations

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from wiretrain_torch.outer import split
from wiretrain_torch.weights import Weights, gather

from ..events import refuse, tell

SHARDED = (
    "job_islands needs the whole model on each worker, as under DDP. It does not work with FSDP, "
    "DeepSpeed's ZeRO or tensor parallelism."
)
MOSTLY_FROZEN = 0.9


def parameters_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list({id(each): each for group in groups for each in group["params"]}.values())


def count_trained(weights: Weights) -> int:
    return sum(parameter.numel() for parameter in weights.parameters if parameter.requires_grad)


def check(weights: Weights) -> None:
    """Call it on every worker of the island, as it uses collectives."""
    if any(type(parameter).__name__ == "DTensor" for parameter in weights.parameters):
        refuse(SHARDED)
    if dist.is_initialized() and dist.get_world_size() > 1 and not _are_replicas(weights):
        refuse(SHARDED)
    if 0 < count_trained(weights) < (1 - MOSTLY_FROZEN) * weights.count:
        tell(
            warning="most of what the script's optimizer holds is frozen, and the islands store and send "
            "that too. Give the optimizer only what it is to train."
        )


def _are_replicas(weights: Weights) -> bool:
    """Not bit for bit, as two kinds of GPU may round the first step differently."""
    if any(getattr(parameter, "_fsdp_flattened", False) for parameter in weights.parameters):
        return False
    if any(count != [weights.count] for count in gather([weights.count], weights.device)):
        return False
    apart = whole = 0.0
    for span in split(weights.count, 1)[0]:
        own = weights.read(span)
        dist.broadcast(first := own.clone(), 0)
        apart, whole = apart + float(own.sub_(first).square().sum()), whole + float(first.square().sum())
    return not apart > 0.01 * whole  # NaNs pass here, as a later check names them.
