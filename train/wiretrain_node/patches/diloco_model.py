"""The models under job_compression=diloco: finds their steps, and drives their rounds."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from wiretrain_torch.diloco.alike import differing, take_from_rank_0
from wiretrain_torch.diloco.hosts import Hosts
from wiretrain_torch.diloco.rounds import BARRIER, Rounds, Settings
from wiretrain_torch.diloco.shards import reshard

from . import endings
from .diloco_report import Reporter
from .events import OTHER_WAY, refuse, tell
from .optimizers import has_checkpoint, steps_before, warn_of_copies

TRIAL_STEPS = 10  # A script may load its checkpoint after a few passes that train nothing.
CAPTURED = f"job_compression=diloco cannot see the steps of a model inside a CUDA graph. {OTHER_WAY}"
OVERLAPS = (
    "job_compression=diloco does not work with two DDP models that share a parameter and train in turns. Put "
    "them in one module, or choose another job_compression."
)

MODELS: WeakKeyDictionary[nn.Module, Model] = WeakKeyDictionary()  # Not in the module, which may be pickled.
_live: list[Model] = []
_hosts: dict[object, Hosts] = {}  # By the default group.
_sharded: WeakKeyDictionary[nn.Module, RemovableHandle] = WeakKeyDictionary()  # The outermost so far.


def hosts(near: Sequence[Tensor] = ()) -> Hosts:
    if (world := dist.group.WORLD) not in _hosts:
        _hosts[world] = Hosts(near)
    return _hosts[world]


def mesh_like(mesh: DeviceMesh | None) -> DeviceMesh:
    """Of this host's workers."""
    if mesh is None and torch.cuda.is_available() and not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.set_device(
            int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
        )  # As torch would.
    return _mesh(hosts(), mesh.device_type if mesh else "cuda" if torch.cuda.is_available() else "cpu")


@cache
def _mesh(hosts: Hosts, device_type: str) -> DeviceMesh:
    return DeviceMesh.from_group(hosts.own, device_type, mesh_dim_names=("dp_shard",))


def adopt(ddp: DistributedDataParallel) -> None:
    MODELS[ddp] = Model(ddp.module, ignored=ddp.parameters_to_ignore)


def adopt_sharded(modules: Sequence[nn.Module]) -> None:
    """Only at its first pass, as a script may yet shard a module around it, or give it its memory."""
    tell(compressing=True)
    for module in modules:
        for inner in filter(_sharded.__contains__, module.modules()):
            _sharded.pop(inner).remove()
        _sharded[module] = module.register_forward_pre_hook(before_forward, prepend=True)


def retire(module: nn.Module) -> None:
    """It is being wrapped again. All hosts would get rank 0's weights, and lose their last steps."""
    own = {id(each) for each in module.parameters() if each.requires_grad}
    for model in [each for each in _live if own.intersection(map(id, each.rounds.outer.weights.tensors))]:
        model.close()


def note_barrier() -> None:
    for model in _live:
        model.rounds.call_roll(BARRIER)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def before_forward(module: Any, *_: object) -> None:
    if not torch.is_grad_enabled():
        return
    if module in _sharded and module not in MODELS:
        if not any(each.requires_grad for each in module.parameters()):
            return
        reshard(module)
        MODELS[module] = Model(module)
    if model := MODELS.get(module):
        if model not in _live:
            refuse(OVERLAPS)
        model.before_training_pass(is_synchronised=getattr(module, "require_backward_grad_sync", True))


class Model:
    """A step is a backward pass that the host's workers have synchronised. It counts at the next pass.

    All hosts count alike then. They might not with optimizer steps, as a GradScaler can skip one on one host.
    """

    def __init__(self, module: nn.Module, *, ignored: Sequence[str] | set[str] = ()) -> None:
        every, bits = os.environ["WIRETRAIN_DILOCO_EVERY"], int(os.environ["WIRETRAIN_DILOCO_BITS"])
        parameters = [each for name, each in module.named_parameters() if name not in ignored]
        take_from_rank_0(
            [*parameters, *(each for name, each in module.named_buffers() if name not in ignored)]
        )
        settings = Settings(None if every == "auto" else int(every), bits=bits)
        self.rounds = Rounds(module, parameters, hosts(), settings, refuse)
        self._reporter, self._stage = Reporter(self.rounds, bits, lambda: self._has_stepped), "new"
        self._reshard = partial(reshard, module)
        self._is_synchronised = self._has_stepped = False
        self._optimizers: set[int] = set()
        self._hooks = [register_optimizer_step_post_hook(self._check_optimizer)]
        _live.append(self)
        endings.MERGES.append(self.merge)
        tell(compressing=True)

    def before_training_pass(self, *, is_synchronised: bool) -> None:
        rounds = self.rounds
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
            refuse(CAPTURED)
        if self._stage == "new":  # The script may have loaded a checkpoint since it wrapped the model.
            take_from_rank_0(rounds.tensors)
            self._stage = "trial"
            self._rebase()
        elif self._has_stepped:
            self._reshard()
            if (
                self._stage == "trial"
                and rounds.steps < TRIAL_STEPS
                and not differing(rounds.outer.weights.tensors)
            ):
                rounds.outer.rebase()
                rounds.resume(rounds.steps + 1)
            else:
                self._stage = "training"
                rounds.step()
            self._reporter.note_step()
        if rounds.follow_unfreezing():
            self._rebase()
        self._is_synchronised, self._has_stepped = is_synchronised, False

    def merge(self) -> None:
        if self._has_stepped or self.rounds.behind:
            self._reshard()
            self.rounds.steps += self._has_stepped
            self._stage, self._has_stepped = "training", False
            self.rounds.merge()
            self._reporter.note_step()

    def close(self) -> None:
        self.merge()
        self.rounds.close()
        self._reporter.close()
        for hook in self._hooks:
            hook.remove()
        _live.remove(self)
        endings.MERGES.remove(self.merge)

    def _rebase(self) -> None:
        self.rounds.outer.rebase()
        trained = (each for each in self.rounds.outer.weights.tensors if each.requires_grad)
        self._hooks += [each.register_post_accumulate_grad_hook(self._note_gradient) for each in trained]  # type: ignore[no-untyped-call]

    def _note_gradient(self, _: Tensor) -> None:
        self._has_stepped |= self._is_synchronised

    def _check_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling() or id(optimizer) in self._optimizers:
            return
        self._optimizers.add(id(optimizer))
        if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
            refuse(f"job_compression=diloco does not work with ZeroRedundancyOptimizer. {OTHER_WAY}")
        warn_of_copies(optimizer, "job_compression=diloco")
        if has_checkpoint() or steps_before([optimizer]):  # The hosts have met before that was saved.
            tell(compressed=True)
