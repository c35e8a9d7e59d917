"""Quantises floats to 8, 4 or 2 bits. Each row holds BLOCK numbers and the two bytes of their scale."""

from __future__ import annotations

import torch
from torch import Tensor

BLOCK, SCALE_BYTES = 256, 2
# The highest level, for each number of bits. Half of it stands for zero. With two bits, a level for zero
# itself would leave only three in use.
TOP = {8: 254, 4: 14, 2: 3}
TINY = torch.finfo(torch.float32).tiny


def row_bytes(bits: int) -> int:
    return BLOCK * bits // 8 + SCALE_BYTES


def encode(numbers: Tensor, bits: int) -> Tensor:
    """Their count is a multiple of BLOCK."""
    blocks, middle = numbers.view(-1, BLOCK), TOP[bits] / 2
    if bits == 2:  # A step of the mean size wastes no level on the few largest numbers.
        scales = blocks.abs().mean(dim=1, keepdim=True).mul_(1.25)
    else:
        scales = blocks.abs().amax(dim=1, keepdim=True).div_(middle).bfloat16().float()
    levels = blocks.div(scales.clamp(min=TINY)).add_(middle).round_().clamp_(0, TOP[bits])
    if bits == 2:  # Fit the scale by least squares, so that the error is always smaller than the input.
        centred = levels - middle
        scales = (blocks * centred).sum(dim=1, keepdim=True).div_(centred.square_().sum(dim=1, keepdim=True))
    packed, *others = levels.to(torch.uint8).chunk(8 // bits, dim=1)
    for place, other in enumerate(others, 1):
        packed |= other << place * bits
    return torch.cat([packed, scales.bfloat16().view(torch.uint8)], dim=1)


def decode(rows: Tensor) -> Tensor:
    packed = rows[:, :-SCALE_BYTES]
    scales = rows[:, -SCALE_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)
    bits = 8 * packed.size(1) // BLOCK
    if bits < 8:
        packed = torch.cat([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], dim=1)
    return packed.float().sub_(TOP[bits] / 2).mul_(scales).flatten()
