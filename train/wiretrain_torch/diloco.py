"""DiLoCo (Douillard et al., 2023): hosts train apart, and now and then take one outer step together."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .exchange import BLOCK, Exchange, decode, encode

Guard = Callable[[], AbstractContextManager[object]]
# Steps taken during an exchange have already undone some of what its result corrects. Kept whole, they
# would overshoot. Streaming DiLoCo (Douillard et al., 2025) also keeps a half.
OVERLAP_KEPT = 0.5


class OuterState(TypedDict):
    steps: int
    shared: torch.Tensor
    velocity: torch.Tensor


class DiLoCo(DistributedDataParallel):
    """DDP among the workers of each host. Call `step` after each optimizer step, and `finish` at the end.

    Every `every` steps, the hosts start to average how far each has moved from the weights that they share.
    `overlap` steps later, that mean is the gradient of a Nesterov step on the shared weights. Each host
    goes on from the result, plus half of its newer steps and all that rounding left out of what it sent.
    For the first `warmup` steps the outer step is a plain mean. `timeout` is that of its process groups,
    which torch does not give the default group's. Other arguments are DDP's.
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
        timeout: timedelta | None = None,
        **ddp_arguments: Any,
    ) -> None:
        overlap = every // 5 if overlap is None else overlap
        if not 0 <= overlap < every:
            raise ValueError(
                f"every is {every} and overlap is {overlap}, but 0 <= overlap < every must hold."
            )
        if not (outer_lr > 0 and 0 <= outer_momentum < 1):
            raise ValueError("outer_lr must be above 0, and outer_momentum from 0 to below 1.")
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not trained:
            raise ValueError("The model has no parameter that requires a gradient.")
        exchange = Exchange(_ranks_by_host(trained[0].device), timeout)
        _take_from_rank_0(*module.parameters(), *module.buffers())
        super().__init__(module, process_group=exchange.own_host, **ddp_arguments)
        self.every, self.overlap, self.warmup = every, overlap, warmup
        self.outer_lr, self.outer_momentum = outer_lr, outer_momentum
        self._trained, self._exchange = trained, exchange
        self._sizes = [parameter.numel() for parameter in trained]
        size = exchange.padded(sum(self._sizes))
        self._shared = torch.zeros(size, dtype=torch.float32, device=trained[0].device)
        self._velocity = torch.zeros_like(self._shared)
        self._steps = 0
        self._round: Iterator[None] | None = None
        self._guard: Guard = nullcontext

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        if not self._steps:  # Not before, as a script may load weights into a model that it has wrapped.
            with torch.no_grad():
                for shared, parameter in self._pieces(self._shared):
                    shared.copy_(parameter)
        return super().forward(*inputs, **named_inputs)  # type: ignore[no-untyped-call]

    @torch.no_grad()
    def step(self, guard: Guard = nullcontext) -> None:
        """Weights change only under `guard`, for which SaveOnSigterm's `held` is meant."""
        self._steps += 1
        self._guard, phase = guard, self._steps % self.every
        if phase == 0:
            self._begin(plain=self._steps <= self.warmup)
        if self._round is not None and phase == self.overlap // 2:
            next(self._round)
        if phase == self.overlap:
            self._complete()

    @torch.no_grad()
    def finish(self, guard: Guard = nullcontext) -> None:
        """Give every rank the same model: the hosts' mean, with rank 0's buffers. Training may go on."""
        self._guard = guard
        if self._steps:
            self._complete()
            self._begin(plain=True)
            self._complete()
            with guard():
                self._adopt(self._shared)
        _take_from_rank_0(*self.module.buffers())

    def get_extra_state(self) -> OuterState:
        """Part of state_dict. An exchange under way has changed nothing yet, so it is left out."""
        count = sum(self._sizes)  # The padding depends on the number of hosts.
        return {"steps": self._steps, "shared": self._shared[:count], "velocity": self._velocity[:count]}

    def set_extra_state(self, state: OuterState) -> None:
        with torch.no_grad():
            self._complete()  # The other hosts count on its transfers.
        count = sum(self._sizes)
        self._steps = state["steps"]
        self._shared[:count], self._velocity[:count] = state["shared"], state["velocity"]

    def _begin(self, *, plain: bool) -> None:
        self._round = self._outer_step(plain)
        next(self._round)

    def _complete(self) -> None:
        for _ in self._round or ():
            pass
        self._round = None

    def _outer_step(self, plain: bool) -> Iterator[None]:
        moved = self._moved()
        sent = encode(moved.view(-1, BLOCK))
        descent = (yield from self._exchange.mean(sent)).flatten()
        unsent = self._moved().sub_(moved).mul_(OVERLAP_KEPT).add_(moved).sub_(decode(sent).flatten())
        with self._guard():
            if not plain:
                self._velocity.mul_(self.outer_momentum).add_(descent)
                descent.add_(self._velocity, alpha=self.outer_momentum).mul_(self.outer_lr)
            self._shared.sub_(descent)
            self._adopt(unsent.neg_().add_(self._shared))

    def _adopt(self, weights: Tensor) -> None:
        for piece, parameter in self._pieces(weights):
            parameter.copy_(piece)

    def _moved(self) -> Tensor:
        moved = self._shared.clone()
        for piece, parameter in self._pieces(moved):
            piece.sub_(parameter)
        return moved

    def _pieces(self, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each trained parameter, behind its part of a flat tensor."""
        for piece, parameter in zip(torch.split(flat[: sum(self._sizes)], self._sizes), self._trained):
            yield piece.view(parameter.shape), parameter


def _ranks_by_host(device: torch.device) -> list[list[int]]:
    """As torchrun has placed them. Without torchrun, each rank is a host."""
    own = torch.tensor([int(os.environ.get("GROUP_RANK", dist.get_rank()))], device=device)
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, own)
    hosts: dict[int, list[int]] = {}
    for rank, host in enumerate(torch.cat(everyone).tolist()):
        hosts.setdefault(host, []).append(rank)
    return list(hosts.values())


def _take_from_rank_0(*tensors: Tensor) -> None:
    """All transfers at once, since one after the other each would cost a round trip."""
    carried = [tensor.detach().contiguous() for tensor in tensors]
    for transfer in [dist.broadcast(copy, 0, async_op=True) for copy in carried]:
        transfer.wait()
    for tensor, copy in zip(tensors, carried):
        tensor.detach().copy_(copy)
