"""Packs a model's tensors into a few large pieces. Pure, and the same however the model is sharded.

A piece is one flat vector, which one worker of each host owns. Within it, tensors of one shape lie together
as a stack, so that one call treats them all.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .quantise import BLOCK

PIECE = 2**24  # Numbers. Only a single matrix makes a piece much larger.
PARTS = 8  # Of a model. They take turns to be exchanged.


class Kind(NamedTuple):
    shape: tuple[int, ...]
    is_hidden: bool  # A weight matrix between two layers, which is never cut.
    dtype: torch.dtype


class Member(NamedTuple):
    tensor: int  # Its index.
    first_row: int  # A large tensor, such as an embedding, is cut into several.


class Stack(NamedTuple):
    kind: Kind
    start: int
    members: tuple[Member, ...]

    @property
    def stop(self) -> int:
        return self.start + len(self.members) * _room(self.kind.shape)

    def within(self, flat: Tensor) -> Tensor:
        """A view with one row for each member."""
        return flat[self.start : self.stop].view(len(self.members), -1)[:, : math.prod(self.kind.shape)]


class Piece(NamedTuple):
    number: int
    stacks: tuple[Stack, ...]

    @property
    def size(self) -> int:
        return self.stacks[-1].stop

    @property
    def members(self) -> int:
        return sum(len(stack.members) for stack in self.stacks)


def pack(tensors: Sequence[Tensor], hidden: Collection[int], multiple: int) -> list[Piece]:
    """Into pieces of like size, whose count is a `multiple` unless some are empty. `hidden` holds ids."""
    total = sum(math.prod(shape_of(tensor)) for tensor in tensors)
    count = multiple * math.ceil(total / (multiple * PIECE))
    members = sorted(
        _members(tensors, hidden, largest=max(BLOCK, min(PIECE, total // multiple))),
        key=lambda each: (-_room(each[0].shape), repr(each[0])),
    )
    loads, bins = [(0, number) for number in range(count)], [members[:0] for _ in range(count)]
    for kind, member in members:
        load, number = loads[0]
        heapq.heapreplace(loads, (load + _room(kind.shape), number))
        bins[number].append((kind, member))
    return [Piece(number, tuple(_stacks(each))) for number, each in enumerate(bins) if each]


def hidden_matrices(models: Iterable[nn.Module]) -> set[int]:
    """The ids of the weights of linear maps and convolutions, without embeddings and each output layer."""
    found: set[int] = set()
    for model in models:
        tables = {
            id(each.weight) for each in model.modules() if isinstance(each, (nn.Embedding, nn.EmbeddingBag))
        }
        matrices = [
            id(tensor)
            for name, tensor in model.named_parameters()
            if "weight" in name.rpartition(".")[2] and tensor.dim() > 1 and not tensor.is_complex()
        ]
        found |= set(matrices[:-1]) - tables
    return found


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """As real numbers, with at least one dimension."""
    return (*tensor.shape, *[2] * tensor.is_complex()) or (1,)


def _members(
    tensors: Sequence[Tensor], hidden: Collection[int], *, largest: int
) -> Iterator[tuple[Kind, Member]]:
    for index, tensor in enumerate(tensors):
        (rows, *others), is_hidden = shape_of(tensor), id(tensor) in hidden
        if tensor.numel():
            height = rows if is_hidden else max(1, largest // math.prod(others))
            for first in range(0, rows, height):
                kind = Kind((min(height, rows - first), *others), is_hidden, tensor.dtype.to_real())
                yield kind, Member(index, first)


def _stacks(members: Iterable[tuple[Kind, Member]]) -> Iterator[Stack]:
    start = 0
    for kind, alike in groupby(members, key=lambda each: each[0]):
        yield (stack := Stack(kind, start, tuple(member for _, member in alike)))
        start = stack.stop


def _room(shape: tuple[int, ...]) -> int:
    """Whole blocks, so that no tensor is rounded by the scale of another."""
    return BLOCK * math.ceil(math.prod(shape) / BLOCK)
