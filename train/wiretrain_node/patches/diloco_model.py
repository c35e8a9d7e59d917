"""One model under job_compression=diloco: finds its steps, drives the rounds, and reports on them."""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from wiretrain_torch.exchange import Hosts
from wiretrain_torch.outer import UNCHANGED_SCRIPT, split
from wiretrain_torch.rounds import Rounds
from wiretrain_torch.schedule import Schedule
from wiretrain_torch.weights import Weights, differing, take_from_rank_0

from .copies import check_for_copies
from .events import OTHER_WAY, refuse, say, tell
from .timing import CLOCK

PARTS = 8
TRIAL_STEPS = 10  # A script may load its checkpoint after a few passes that train nothing.
NOTABLE_CHANGE = 1.5  # The interval is logged again once it has changed by this factor.
NOTABLE_SHARE = 0.05


def hosts_for(module: nn.Module) -> Hosts:
    trained = (parameter for parameter in module.parameters() if parameter.requires_grad)
    return Hosts(next(trained, torch.empty(0)).device, timeout=None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def before_forward(ddp: DistributedDataParallel, models: Mapping[object, Model]) -> None:
    if torch.is_grad_enabled() and (model := models.get(ddp)):
        model.before_training_pass(is_synchronised=ddp.require_backward_grad_sync)


class Model:
    """A step is a backward pass that DDP has synchronised. It counts at the start of the next training pass.

    All hosts count alike then, which optimizer steps would not ensure: a GradScaler can skip one on one host.
    """

    def __init__(self, ddp: DistributedDataParallel, hosts: Hosts) -> None:
        every, bits = os.environ["WIRETRAIN_DILOCO_EVERY"], int(os.environ["WIRETRAIN_DILOCO_BITS"])
        named = [*ddp.module.named_parameters(), *ddp.module.named_buffers()]
        tensors = [tensor for name, tensor in named if name not in ddp.parameters_to_ignore]
        self._weights = weights = Weights([tensor for tensor in tensors if tensor.requires_grad])
        take_from_rank_0(tensors, weights.device)
        parts = split(weights.count, PARTS)
        self._rounds = rounds = Rounds(
            weights,
            hosts,
            UNCHANGED_SCRIPT._replace(bits=bits),
            Schedule(len(parts), None if every == "auto" else int(every)),
            parts,
            state_device=torch.device("cpu"),
            replicate=False,
        )
        self._stage = "new"
        self._is_synchronised = self._has_stepped = False
        self._said_every, self._bits, self._pid = 0, bits, os.getpid()
        self._marks = [self._mark()] * 2  # At the first step, and at the last.
        self._optimizers: set[int] = set()
        for parameter in weights.parameters:
            parameter.register_post_accumulate_grad_hook(self._note_gradient)  # type: ignore[no-untyped-call]
        register_optimizer_step_post_hook(self._check_optimizer)
        CLOCK.exchanges.append(lambda: rounds.waited)
        atexit.register(self._sum_up)
        tell(compressing=True)

    def before_training_pass(self, *, is_synchronised: bool) -> None:
        weights, rounds = self._weights, self._rounds
        if self._stage == "new":  # The script may have loaded a checkpoint since it wrapped the model.
            take_from_rank_0(weights.parameters, weights.device)
            rounds.rebase()
            self._stage = "trial"
        elif self._has_stepped:
            if self._stage == "trial" and rounds.steps < TRIAL_STEPS and not self._hosts_differ():
                rounds.rebase()
                rounds.skip()
            else:
                self._step()
        self._is_synchronised, self._has_stepped = is_synchronised, False

    def _hosts_differ(self) -> bool:
        return bool(differing(self._weights.parameters, self._weights.device))

    def _step(self) -> None:
        if self._stage == "trial":
            self._stage, self._marks[0] = "training", self._mark()
            tell(compressed=True)
        self._rounds.step()
        self._marks[1], schedule = self._mark(), self._rounds.schedule
        CLOCK.note_step(self._rounds.steps)
        is_news = not self._said_every / NOTABLE_CHANGE < schedule.every < self._said_every * NOTABLE_CHANGE
        if is_news and (schedule.measured or not schedule.is_automatic):
            self._said_every = schedule.every
            reason = schedule.measured and (
                f" A step takes {schedule.measured.step:.3g} s. The whole model takes "
                f"{schedule.parts * schedule.measured.link:.3g} s to exchange, and "
                f"{schedule.parts * schedule.measured.work:.3g} s of work."
            )
            say(f"{self._setting()}.{reason or ''}")

    def _note_gradient(self, _: Tensor) -> None:
        self._has_stepped |= self._is_synchronised

    def _check_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        """An optimizer that keeps the weights elsewhere would undo each outer step."""
        if torch.compiler.is_compiling() or id(optimizer) in self._optimizers:
            return
        self._optimizers.add(id(optimizer))
        if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
            refuse(f"job_compression=diloco does not work with ZeroRedundancyOptimizer. {OTHER_WAY}")
        check_for_copies(optimizer, "job_compression=diloco")
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        are_copies = not any(isinstance(parameter, nn.Parameter) for parameter in held) or len(held) == 1
        is_whole = sum(parameter.numel() for parameter in held) == self._weights.count
        if is_whole and are_copies and not set(held) & set(self._weights.parameters):
            refuse(f"job_compression=diloco does not work with an optimizer that steps copies. {OTHER_WAY}")

    def _mark(self) -> tuple[float, float, float, float]:
        return time.monotonic(), self._rounds.waited, self._rounds.worked, CLOCK.collectives

    def _setting(self) -> str:
        every = self._rounds.schedule.every
        return f"job_compression=diloco exchanges the model every {every} steps, at {self._bits} bits"

    def _sum_up(self) -> None:
        if self._stage != "training" or os.getpid() != self._pid or os.environ.get("RANK", "0") != "0":
            return
        seconds, waited, worked, collectives = (last - first for first, last in zip(*self._marks))
        causes = {
            "waiting for the exchange": waited / seconds,
            "the outer steps": worked / seconds,
            "the script's own collectives": collectives / seconds,
        }
        notable = [f"{share:.0%} went to {what}" for what, share in causes.items() if share >= NOTABLE_SHARE]
        shares = "; ".join([f"{max(0, 1 - sum(causes.values())):.0%} of the time was computing", *notable])
        steps, behind = self._rounds.steps + self._has_stepped, self._rounds.behind + self._has_stepped
        lack = f"Rank 0's weights lack at most the last {behind} of the other hosts' {steps} steps."
        if 2 * behind > steps:
            tell(warning=f"{lack} Train for longer, or lower job_diloco_every.")
        say(remark := f"{self._setting()}. {shares}. {lack}")
        tell(remark=remark, topic="diloco")
