"""Small collectives in the script's default process group."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist


def gather(numbers: Sequence[int], near: Sequence[torch.Tensor] = ()) -> list[list[int]]:
    """Each rank's numbers. torch's collectives for objects need numpy, and unpickle what a peer sends."""
    own = torch.tensor(numbers, dtype=torch.int64, device=worlds_device(near))
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, own)
    return [each.tolist() for each in everyone]


def worlds_device(near: Sequence[torch.Tensor] = ()) -> torch.device:
    """NCCL carries only what lies on the GPU: that of these tensors, as a script may not have set its own."""
    if "gloo" in dist.get_backend() or not torch.cuda.is_available():
        return torch.device("cpu")
    return next(
        (each.device for each in near if each.is_cuda), torch.device("cuda", torch.cuda.current_device())
    )
