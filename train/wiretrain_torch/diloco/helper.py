"""DiLoCo for a hand-written loop."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import nullcontext
from datetime import timedelta
from itertools import accumulate
from typing import Any, NoReturn, TypedDict

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .alike import take_from_rank_0
from .hosts import Hosts
from .layout import shape_of
from .quantise import TOP
from .rounds import Rounds, Settings
from .weights import Guard

WRAPPED_AGAIN = (
    "This DiLoCo model has been wrapped in DistributedDataParallel again, as Trainer, Accelerate and "
    "Lightning do, so every gradient would still cross the link. Give them the plain model, and set "
    "job_compression=diloco."
)


class _OuterStateExtras(TypedDict, total=False):
    trained: list[int]  # The indices of the parameters in it. By default, those that require a gradient.


class OuterState(_OuterStateExtras):
    steps: int
    shared: Tensor  # The parameters, flat and one after the other.
    velocity: Tensor  # Likewise. As in torch's optimizers, it points uphill.


class DiLoCo(DistributedDataParallel):
    """DDP among the workers of each host. Call `step` after each optimizer step, and `finish` at the end.

    Once in `every` steps, the hosts average how far each has moved from the weights that they share, part by
    part and with `bits` bits a number. `overlap` steps later, that mean leads to a Nesterov step on the
    shared weights. Each host goes on from the result, plus its newer steps and the quantisation error of what
    it sent. For the first `warmup` steps the outer step is a plain mean. `timeout` is that of its process
    groups, by default the script's. Other arguments are DDP's.
    """

    compresses_itself = True  # So job_compression leaves it alone.

    def __init__(
        self,
        module: nn.Module,
        *,
        every: int = 50,
        overlap: int | None = None,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        warmup: int = 0,
        bits: int = 8,
        timeout: timedelta | None = None,
        **ddp_arguments: Any,
    ) -> None:
        overlap = every // 5 if overlap is None else overlap
        if not 0 <= overlap < every:
            raise ValueError(
                f"every is {every} and overlap is {overlap}, but 0 <= overlap < every must hold."
            )
        if not ((outer_lr is None or outer_lr > 0) and 0 <= (outer_momentum or 0) < 1):
            raise ValueError("outer_lr must be above 0, and outer_momentum from 0 to below 1.")
        if bits not in TOP:
            raise ValueError(f"bits is {bits}, and must be 8, 4 or 2.")
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise ValueError("The model has no parameter that requires a gradient.")
        hosts = Hosts(list(module.parameters()), timeout)
        take_from_rank_0([*module.parameters(), *module.buffers()])
        super().__init__(module, process_group=hosts.own, **ddp_arguments)
        self.every, self.overlap, self.warmup = every, overlap, warmup
        settings = Settings(every, overlap, bits, outer_lr, outer_momentum, warmup)
        self._rounds = Rounds(module, list(module.parameters()), hosts, settings, _refuse)
        self.outer_lr, self.outer_momentum = self._rounds.rule()[:2]
        self._rebase()
        # Not as a decorator, which would make importing this package take seconds.
        self._before_training_pass = torch.compiler.disable(self._follow_script)  # type: ignore[no-untyped-call]

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        if getattr(DistributedDataParallel, "_active_ddp_module", None) and torch.is_grad_enabled():
            raise RuntimeError(WRAPPED_AGAIN)
        if self.training and torch.is_grad_enabled():
            self._before_training_pass()
        return super().forward(*inputs, **named_inputs)  # type: ignore[no-untyped-call]

    def step(self, guard: Guard = nullcontext) -> None:
        """Weights change only under `guard`, for which SaveOnSigterm's `held` is meant."""
        self._rounds.step(guard)

    def finish(self, guard: Guard = nullcontext) -> None:
        """Give every rank the same model: the hosts' mean, with rank 0's buffers. Training may go on."""
        if self._rounds.steps:
            self._rounds.merge(guard)
        # Unlike GPUs round the outer step differently, so there the parameters differ a little too.
        take_from_rank_0([*self.module.parameters(), *self.module.buffers()])

    def get_extra_state(self) -> OuterState:
        """Part of state_dict. An exchange under way has changed nothing yet, so it is left out."""
        rounds = self._rounds
        flat = torch.empty(2, self._starts()[-1], dtype=torch.float32, device="cpu")
        rounds.outer.wait()
        for kept, saved in self._places(flat):
            saved.copy_(kept)
        return {
            "steps": rounds.steps,
            "shared": flat[0],
            "velocity": flat[1].neg_(),
            "trained": rounds.trained,
        }

    def set_extra_state(self, state: OuterState) -> None:
        rounds = self._rounds
        rounds.complete()  # The other hosts count on its transfers.
        rounds.track(state.get("trained", rounds.trained))
        rounds.resume(state["steps"])
        outer = rounds.outer
        outer.settled = {
            piece.number: outer.blank(2, piece.size, dtype=torch.float32).zero_() for piece in outer.pieces
        }
        for kept, saved in self._places(torch.stack([state["shared"], -state["velocity"]])):
            kept.copy_(saved)
        outer.states = {piece.number: outer.settled[piece.number] for piece in outer.own}

    def _follow_script(self) -> None:
        # A script may load weights after wrapping the model.
        if self._rounds.follow_unfreezing() or not self._rounds.steps:
            self._rebase()

    def _rebase(self) -> None:
        self._rounds.outer.settled = {}
        self._rounds.outer.rebase()

    def _starts(self) -> list[int]:
        return [0, *accumulate(math.prod(shape_of(each)) for each in self._rounds.outer.weights.tensors)]

    def _places(self, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the same two rows of numbers: in the outer state, and in the saved form."""
        outer, starts = self._rounds.outer, self._starts()
        assert outer.settled is not None
        for piece in outer.pieces:
            for stack in piece.stacks:
                for row, saved in zip(outer.settled[piece.number], flat):
                    for kept, member in zip(stack.within(row), stack.members):
                        start = starts[member.tensor] + member.first_row * math.prod(stack.kind.shape[1:])
                        yield kept, saved[start : start + len(kept)]


def _refuse(problem: str) -> NoReturn:
    raise RuntimeError(problem)
