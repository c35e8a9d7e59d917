"""DiLoCo for a hand-written loop: hosts train apart, and now and then take one outer step together."""

from __future__ import annotations

from contextlib import nullcontext
from datetime import timedelta
from typing import Any, TypedDict

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .exchange import Hosts
from .outer import Method, Outer, split
from .quantise import TOP
from .rounds import Guard, Rounds
from .schedule import Schedule
from .weights import Weights, take_from_rank_0

WRAPPED_AGAIN = (
    "This DiLoCo model has been wrapped in DistributedDataParallel again, as Trainer, Accelerate and "
    "Lightning do, so every gradient would still cross the link. Give them the plain model, and set "
    "job_compression=diloco."
)


class OuterState(TypedDict):
    steps: int
    shared: torch.Tensor
    velocity: torch.Tensor


class DiLoCo(DistributedDataParallel):
    """DDP among the workers of each host. Call `step` after each optimizer step, and `finish` at the end.

    Every `every` steps, the hosts start to average how far each has moved from the weights that they share,
    with `bits` bits a number. `overlap` steps later, that mean is the gradient of a Nesterov step on the
    shared weights. Each host goes on from the result, plus half of its newer steps and the quantisation
    error of what it sent. For the first `warmup` steps the outer step is a plain mean. With several
    `parts`, those of the model take turns. `offload` keeps the outer state in host memory. `timeout` is that
    of its process groups, which torch does not give the default group's. Other arguments are DDP's.
    """

    compresses_itself = True  # So job_compression leaves it alone.

    def __init__(
        self,
        module: nn.Module,
        *,
        every: int = 50,
        overlap: int | None = None,
        outer_lr: float = 0.8,
        outer_momentum: float = 0.7,
        warmup: int = 150,
        bits: int = 8,
        parts: int = 1,
        offload: bool = False,
        timeout: timedelta | None = None,
        **ddp_arguments: Any,
    ) -> None:
        overlap = every // 5 if overlap is None else overlap
        if not 0 <= overlap < every:
            raise ValueError(
                f"every is {every} and overlap is {overlap}, but 0 <= overlap < every must hold."
            )
        if parts < 1:
            raise ValueError(f"parts is {parts}, and must be at least 1.")
        if not (outer_lr > 0 and 0 <= outer_momentum < 1):
            raise ValueError("outer_lr must be above 0, and outer_momentum from 0 to below 1.")
        if bits not in TOP:
            raise ValueError(f"bits is {bits}, and must be 8, 4 or 2.")
        # Streaming DiLoCo (Douillard et al., 2025) also keeps a half.
        method = Method(outer_lr, outer_momentum, warmup, kept=0.5, bits=bits)
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not trained:
            raise ValueError("The model has no parameter that requires a gradient.")
        weights = Weights(trained)
        hosts, spans = Hosts(weights.device, timeout), split(weights.count, parts)
        take_from_rank_0([*module.parameters(), *module.buffers()], weights.device)
        super().__init__(module, process_group=hosts.own, **ddp_arguments)
        self.every, self.overlap, self.warmup = every, overlap, warmup
        self.outer_lr, self.outer_momentum = outer_lr, outer_momentum
        self._home = weights.device
        self._rounds = Rounds(
            weights,
            hosts,
            method,
            Schedule(len(spans), every, overlap),
            spans,
            state_device=torch.device("cpu") if offload else weights.device,
            replicate=True,  # For state_dict.
        )

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        if getattr(DistributedDataParallel, "_active_ddp_module", None) and torch.is_grad_enabled():
            raise RuntimeError(WRAPPED_AGAIN)
        if not self._rounds.steps:  # Not in __init__, as a script may load weights after wrapping the model.
            self._rounds.rebase()
        return super().forward(*inputs, **named_inputs)  # type: ignore[no-untyped-call]

    def step(self, guard: Guard = nullcontext) -> None:
        """Weights change only under `guard`, for which SaveOnSigterm's `held` is meant."""
        self._rounds.step(guard)

    def finish(self, guard: Guard = nullcontext) -> None:
        """Give every rank the same model: the hosts' mean, with rank 0's buffers. Training may go on."""
        if self._rounds.steps:
            self._rounds.merge(guard)
        take_from_rank_0(list(self.module.buffers()), self._home)

    def get_extra_state(self) -> OuterState:
        """Part of state_dict. An exchange under way has changed nothing yet, so it is left out."""
        return {"steps": self._rounds.steps, "shared": self._outer.shared, "velocity": self._outer.velocity}

    def set_extra_state(self, state: OuterState) -> None:
        self._rounds.complete()  # The other hosts count on its transfers.
        self._rounds.resume(state["steps"])
        self._outer.shared.copy_(state["shared"])
        self._outer.velocity.copy_(state["velocity"])

    @property
    def _outer(self) -> Outer:
        assert self._rounds.outer
        return self._rounds.outer
