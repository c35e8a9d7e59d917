"""A mean across hosts that sends one byte for each number, while the caller goes on computing."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

BLOCK = 1024  # Numbers that share a scale.
LEVELS = 127


def encode(blocks: Tensor) -> Tensor:
    """Each row of BLOCK floats becomes as many bytes, and the four bytes of their scale."""
    scales = blocks.abs().amax(dim=1, keepdim=True).div_(LEVELS).clamp_(min=torch.finfo(blocks.dtype).tiny)
    return torch.cat([blocks.div(scales).round_().to(torch.int8), scales.view(torch.int8)], dim=1)


def decode(codes: Tensor) -> Tensor:
    return codes[:, :BLOCK] * codes[:, BLOCK:].contiguous().view(torch.float32)


class Exchange:
    """Each host adds up one slice of the blocks and hands the result round.

    So a host sends less than two bytes for each number, however many hosts there are. Its first worker
    speaks for it. Every rank must create this, with the same list of each host's ranks.
    """

    def __init__(self, hosts: Sequence[Sequence[int]], timeout: timedelta | None) -> None:
        speakers = [ranks[0] for ranks in hosts]
        self.own_host, _ = dist.new_subgroups_by_enumeration(hosts, timeout)  # type: ignore[no-untyped-call]
        self._across = dist.new_group(speakers, timeout)
        self._speaker = next(ranks[0] for ranks in hosts if dist.get_rank() in ranks)
        self._shares = [len(ranks) / dist.get_world_size() for ranks in hosts]
        self._left_out: Tensor | float = 0.0  # By the rounding of the last sum.

    def padded(self, count: int) -> int:
        """The next size that gives each host whole blocks."""
        return count + -count % (BLOCK * len(self._shares))

    def mean(self, codes: Tensor) -> Generator[None, None, Tensor]:
        """Weigh each host by its workers. It pauses twice, each time with a transfer under way."""
        result = torch.empty_like(codes)
        if dist.get_rank() == self._speaker:
            slices = result.chunk(len(self._shares))
            transfer = dist.all_to_all_single(result, codes, group=self._across, async_op=True)
            yield
            transfer.wait()
            total = decode(slices[0]).mul_(self._shares[0]).add_(self._left_out)
            for part, share in zip(slices[1:], self._shares[1:]):
                total.add_(decode(part), alpha=share)
            summed = encode(total)
            self._left_out = total.sub_(decode(summed))
            transfer = dist.all_gather(list(slices), summed, group=self._across, async_op=True)
            yield
            transfer.wait()
        else:
            yield
            yield
        dist.broadcast(result, self._speaker, group=self.own_host)
        return decode(result)
