"""One worker's share of the outer state: the weights that the hosts share, and their velocity.

The state lies in host memory, pinned if the model is on a GPU, and the arithmetic is done where the model is.
`rebase`, `send` and `settle` touch the model, so every worker calls them, on the thread that trains. `step`
does most of the work, and any thread may call it. A tensor of the state is replaced, and never changed.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from .layout import Piece
from .quantise import BLOCK, decode, encode, row_bytes
from .rule import Rule, direction, lengths_of
from .undoing import Witness
from .weights import Guard, Weights

Terms = Sequence[tuple[Tensor, float]]  # Quantised moves, each with its weight in a mean.


class Update(NamedTuple):
    """How far a host has moved from the shared weights in one piece. Both are views of `packet`."""

    packet: Tensor
    lengths: Tensor
    quantised: Tensor


class Mean(NamedTuple):
    terms: Terms
    lengths: Terms


class Outer:
    def __init__(self, weights: Weights, pieces: Sequence[Piece]) -> None:
        self.weights, self.pieces, self.device = weights, pieces, weights.device
        self.witness = Witness(weights.tensors)
        self.own = [piece for piece in pieces if weights.owns(piece)]
        self.states: dict[int, Tensor] = {}  # By piece: the shared weights, and below them their velocity.
        # For a state_dict: a dictionary in which every worker keeps each state that its model has reached.
        self.settled: dict[int, Tensor] | None = None
        self._owed: dict[int, Tensor] = {}  # What outer steps have yet to add to the model.
        # The rounding error of the last write to a 16-bit model. If it counted as the host's own progress,
        # each round would take back the small changes of the one before.
        self._remainders: dict[int, Tensor] = {}
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def rebase(self) -> None:
        """Take the model's weights as those that the hosts share."""
        self._owed, self._remainders = {}, {}
        with self._at_work():
            for piece in self.pieces:
                if (values := self._read(piece)) is not None:
                    self.states[piece.number] = to_host(torch.stack([values, torch.zeros_like(values)]))
                if self.settled is not None:
                    self.settled[piece.number] = self._state_for_all(piece)

    def send(self, pieces: Iterable[Piece], bits: int) -> dict[int, Update]:
        """This worker's updates. What rounding leaves out stays in the model, and so is sent next time."""
        updates = {}
        with self._at_work():
            for piece in pieces:
                if (values := self._read(piece)) is not None:
                    move = values.sub_(self.to_device(self.states[piece.number][0]))
                    packet = torch.cat(
                        [lengths_of(piece, move).view(torch.uint8), encode(move, bits).flatten()]
                    )
                    updates[piece.number] = update_in(to_host(packet), piece)
        return updates

    def step(self, means: Mapping[int, Mean], sent: Mapping[int, Update], rule: Rule) -> None:
        """Step the shared weights. `sent` has those of its own updates that are in the means."""
        with self.beside_training():
            for piece in (piece for piece in self.own if piece.number in means):
                number, mean = piece.number, means[piece.number]
                lengths = self.to_device(torch.stack([each * weight for each, weight in mean.lengths]))
                change = direction(piece, self.total(mean.terms), lengths, rule)
                state = self.states[number].to(self.device, non_blocking=True, copy=True)
                shared, velocity = state
                velocity.mul_(rule.momentum).add_(change) if rule.momentum else velocity.zero_()
                shared.add_(change.add_(velocity, alpha=rule.momentum).mul_(rule.lr))
                if number in sent:  # That much of its own move is in the shared weights now.
                    change.sub_(decode(self.to_device(sent[number].quantised)))
                if number in self._owed:
                    change.add_(self.to_device(self._owed[number]))
                self.states[number], self._owed[number] = to_host(state), to_host(change)

    def settle(self, pieces: Iterable[Piece], *, replaces: bool = False, guard: Guard = nullcontext) -> None:
        """Bring the outer steps into the model, which keeps its newer steps unless this `replaces` it."""
        with self._at_work(), self.witness.outer_step():
            for piece in pieces:
                values, owed = None if replaces else self._read(piece), self._owed.pop(piece.number, None)
                if values is not None and owed is not None:
                    values.add_(self.to_device(owed))
                elif replaces and self.weights.owns(piece):
                    values = self.to_device(self.states[piece.number][0])
                if values is not None:
                    self._keep_remainder(piece, values)
                values = self.weights.from_owner(piece, values)
                state = None if self.settled is None else self._state_for_all(piece)
                with guard():
                    self.weights.write(piece, values)
                    if self.settled is not None and state is not None:
                        self.settled[piece.number] = state

    def total(self, terms: Terms) -> Tensor:
        (quantised, weight), *others = terms
        result = decode(self.to_device(quantised)).mul_(weight)
        for quantised, weight in others:
            result.add_(decode(self.to_device(quantised)), alpha=weight)
        return result

    def blank(self, *shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        """Host memory to receive into."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=bool(self._stream))

    def blank_update(self, piece: Piece, bits: int) -> Update:
        return update_in(self.blank(4 * piece.members + piece.size // BLOCK * row_bytes(bits)), piece)

    def to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    def wait(self) -> None:
        """For all that this thread has given the GPU to do."""
        if self._stream:
            torch.cuda.current_stream(self.device).synchronize()

    @contextmanager
    def beside_training(self) -> Iterator[None]:
        if self._stream:  # A new thread begins on the first GPU, and would open a context there.
            torch.cuda.set_device(self.device)
        with torch.cuda.stream(self._stream) if self._stream else nullcontext(), self._at_work():
            yield

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        """Copies to host memory are complete only when this ends."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):  # The script's may be on.
            yield
        self.wait()

    def _read(self, piece: Piece) -> Tensor | None:
        values = self.weights.read(piece)
        if values is not None and piece.number in self._remainders:
            values.add_(self.to_device(self._remainders[piece.number]))
        return values

    def _keep_remainder(self, piece: Piece, values: Tensor) -> None:
        if coarse := [stack for stack in piece.stacks if stack.kind.dtype.itemsize < 4]:
            remainder = torch.zeros_like(values, dtype=torch.bfloat16)
            for stack in coarse:
                exact = stack.within(values)
                stack.within(remainder).copy_(exact - exact.to(stack.kind.dtype))
            self._remainders[piece.number] = to_host(remainder)

    def _state_for_all(self, piece: Piece) -> Tensor:
        if (own := self.states.get(piece.number)) is None:
            return to_host(self.weights.from_owner(piece, None, 2))
        self.weights.from_owner(piece, self.to_device(own))
        return own


def update_in(packet: Tensor, piece: Piece) -> Update:
    lengths, quantised = packet[: 4 * piece.members], packet[4 * piece.members :]
    return Update(packet, lengths.view(torch.float32), quantised.view(piece.size // BLOCK, -1))


def mean_of(updates: Iterable[tuple[Update, float]]) -> Mean:
    weighted = list(updates)
    return Mean([(each.quantised, w) for each, w in weighted], [(each.lengths, w) for each, w in weighted])


def to_host(tensor: Tensor) -> Tensor:
    """From a GPU, torch copies into pinned memory, which it reuses."""
    return tensor.to("cpu", non_blocking=True)
