"""Which of a script's tensors the islands share, and whether they can."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from wiretrain_torch.diloco.alike import checksums, differing, digest_of_shapes
from wiretrain_torch.diloco.shards import is_sharded, reshard
from wiretrain_torch.world import gather, worlds_device

from ..events import refuse, tell
from ..optimizers import parameters_of, steps_before

SHARDED = (
    "job_islands needs each worker to have the whole model, as under DDP, or a shard of it from FSDP2's "
    "fully_shard. It does not work with FSDP1, DeepSpeed's ZeRO or pipelines."
)
MOSTLY_FROZEN = 0.9


class Trainable(NamedTuple):
    """An optimizer's models, with all that any optimizer holds of them."""

    models: list[nn.Module]
    steps_before: int | None
    tensors: list[Tensor]
    others: list[Tensor]  # The models' other parameters.

    def frozen(self) -> list[Tensor]:
        """With their buffers, which a script may replace, as far as one worker holds them whole."""
        found = _unique([*self.others, *(each for model in self.models for each in model.buffers())])
        return [each for each in found if each.numel() and not is_sharded(each)]

    def digest(self) -> str:
        """All workers call this. Frozen shards must match, as FSDP2 too gives no worker another's weights."""
        sharded = checksums(filter(is_sharded, self.others))
        return f"{digest_of_shapes(self.tensors):x}-{hash(tuple(sharded)) % 2**32:x}"


def find(optimizer: Optimizer, all_optimizers: Iterable[Optimizer]) -> Trainable:
    """A worker that is alone on its host may have no wrapper that names the model, so look at all modules."""
    order = {id(each): index for index, each in enumerate(parameters_of(optimizer))}
    modules = [
        each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)
    ]
    inner = {id(child) for module in modules for child in module.children()}
    outermost = (
        (module, [order[id(p)] for p in module.parameters() if id(p) in order])
        for module in modules
        if id(module) not in inner
    )
    models = [
        module
        for module, held in sorted((each for each in outermost if each[1]), key=lambda each: min(each[1]))
    ]
    for model in models:
        reshard(model)
    within = _unique([*(each for model in models for each in model.parameters()), *parameters_of(optimizer)])
    ids = set(map(id, within))
    optimizers = [
        each
        for each in dict.fromkeys([optimizer, *all_optimizers])
        if ids.intersection(map(id, parameters_of(each)))
    ]
    held = [parameter for each in optimizers for parameter in parameters_of(each)]
    ids = set(map(id, held))
    tensors = [each for each in _unique([*within, *held]) if id(each) in ids]
    return Trainable(
        models, steps_before(optimizers), tensors, [each for each in within if id(each) not in ids]
    )


def count_trained(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors if tensor.requires_grad)


def check(tensors: Sequence[Tensor]) -> None:
    """Call it on every worker of the island, as it uses collectives."""
    if dist.is_initialized() and dist.get_world_size() > 1 and not _are_replicas(tensors):
        refuse(SHARDED)
    if 0 < count_trained(tensors) < (1 - MOSTLY_FROZEN) * sum(tensor.numel() for tensor in tensors):
        tell(
            warning="most of what the script's optimizer holds is frozen, and the islands store and send "
            "that too. Give the optimizer only what it is to train."
        )


def _are_replicas(tensors: Sequence[Tensor]) -> bool:
    """Not bit for bit, as two kinds of GPU may round the first step differently."""
    if any(getattr(tensor, "_fsdp_flattened", False) for tensor in tensors):
        return False
    if len({digest for (digest,) in gather([digest_of_shapes(tensors)], tensors)}) > 1:
        return False
    plain, apart = [tensor.detach() for tensor in tensors if not is_sharded(tensor)], 0.0
    for own in differing(plain):
        dist.broadcast(first := own.to(worlds_device(tensors), copy=True).contiguous(), 0)
        apart += float((own - first.to(own.device)).norm()) ** 2
    # NaNs pass here, as a later check names them.
    return not (apart and apart > 0.01 * sum(float(each.norm()) ** 2 for each in plain))


def _unique(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(each): each for each in tensors}.values())
