"""Applies job_gloo_pieces: cuts a large all-reduce into pieces, which Gloo sends at once.

Gloo sends 1 MiB only when the receiver has said that it is ready, so one all-reduce leaves a long link idle
for much of the time. Several at once fill each other's gaps.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo  # torch.compiler.disable would import dynamo with this module.

SETTING = "WIRETRAIN_GLOO_PIECES"
AUTO_COUNT = 8
LEAST_PIECE_BYTES = 1 << 20
# This leans on private parts of torch, so `auto` keeps to the releases between those that were tried.
OLDEST_TORCH, NEWEST_TORCH = (2, 6), (2, 14)
PINGS = 3
NEAR_SECONDS = 0.005  # On a shorter round trip, one all-reduce already fills the link.


class Pieces(dist.Work):
    """The all-reduces of a tensor's pieces, as one."""

    def __init__(self, tensors: list[torch.Tensor], transfers: list[Any]) -> None:
        super().__init__()
        self._tensors, self._transfers = tensors, transfers

    def wait(self, timeout: timedelta | float = 0.0) -> bool:
        """To torch, a timeout of 0 is none."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        deadline = time.monotonic() + seconds
        for transfer in self._transfers:
            transfer.wait(seconds and max(deadline - time.monotonic(), 0.001))
        return True

    def synchronize(self) -> None:
        for transfer in self._transfers:
            transfer.synchronize()

    def exception(self) -> Any:
        return next((transfer.exception() for transfer in self._transfers if not transfer.is_success()), None)

    def is_completed(self) -> bool:
        return all(transfer.is_completed() for transfer in self._transfers)

    def is_success(self) -> bool:
        return all(transfer.is_success() for transfer in self._transfers)

    def result(self) -> list[torch.Tensor]:
        return self._tensors

    def get_future(self) -> torch.futures.Future[Any]:
        tensors = self._tensors

        def whole(done: torch.futures.Future[Any]) -> list[torch.Tensor]:
            done.value()  # Raises what any piece has raised.
            return tensors

        return torch.futures.collect_all([each.get_future() for each in self._transfers]).then(whole)


class ThroughPython(dist.ProcessGroup):
    """A group for DDP's reducer, which is C++ and would pass by a method that is replaced in Python.

    A hook would do that too, but takes the one place for a hook, and breaks `join`'s division.
    """

    def __init__(self, group: Any) -> None:
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg]
        self._group = group

    @_disable_dynamo
    def allreduce(self, *args: Any) -> Any:
        work = self._group.allreduce(*args)
        if not isinstance(work, Pieces):
            return work
        # The C++ of torch 2.6 forgets the methods of a Python object that only it holds.
        return torch._C._distributed_c10d._create_work_from_future(work.get_future())  # type: ignore[attr-defined]

    @_disable_dynamo
    def broadcast(self, *args: Any) -> Any:
        return self._group.broadcast(*args)

    @_disable_dynamo
    def getBackendName(self) -> str:
        return str(self._group.name())


def _is_gloo_on_the_cpu(group: Any) -> bool:
    cpu = torch.device("cpu")
    return cpu in group._device_types and group._get_backend(cpu).name() == "gloo"


def _cut(tensors: list[Any], most: int) -> Sequence[torch.Tensor]:
    """No pieces, if it goes whole. That must rest only on what is the same on every rank."""
    if len(tensors) != 1 or not isinstance(tensor := tensors[0], torch.Tensor):
        return []
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return []
    with torch._C.DisableTorchFunctionSubclass():
        count = min(most, tensor.numel() * tensor.element_size() // LEAST_PIECE_BYTES)
        if count < 2 or not tensor.is_cpu or tensor.layout != torch.strided:
            return []
        return tensor.detach().as_strided([tensor.numel()], [1]).chunk(count)  # Flat, as Gloo reads it.


class Cutter:
    """Leaves torch's all-reduce and DDP as they are, until the ranks first agree to cut."""

    def __init__(self, ddp: Any) -> None:
        self._ddp, self._most, self._is_installed = ddp, 1, False

    def cut_into(self, most: int) -> None:
        self._most = most
        if most > 1 and not self._is_installed:
            self._is_installed = True
            self._cut_all_reduces()
            _lead_buckets_through_python(self._ddp)

    def _cut_all_reduces(self) -> None:
        groups: Any = dist.ProcessGroup
        whole = groups.allreduce

        @_disable_dynamo
        @functools.wraps(whole)
        def allreduce(group: Any, *args: Any, **kwargs: Any) -> Any:
            """torch takes a tensor or a list of them, by position or by name."""
            given = args[0] if args else kwargs.get("tensors", kwargs.get("tensor"))
            tensors: list[Any] = list(given) if isinstance(given, (list, tuple)) else [given]
            if not (pieces := _cut(tensors, self._most)) or not _is_gloo_on_the_cpu(group):
                return whole(group, *args, **kwargs)
            options = {name: value for name, value in kwargs.items() if name not in ("tensors", "tensor")}
            return Pieces(tensors, [whole(group, [piece], *args[1:], **options) for piece in pieces])

        groups.allreduce = allreduce


def _lead_buckets_through_python(ddp: Any) -> None:
    # torch's C++ side holds no reference.
    groups: WeakKeyDictionary[object, ThroughPython] = WeakKeyDictionary()
    register_builtin = ddp._register_builtin_comm_hook

    def then_lead(set_group: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(set_group)
        def method(model: Any, *args: Any, **kwargs: Any) -> None:
            set_group(model, *args, **kwargs)
            if model.device_type == "cpu" and _is_gloo_on_the_cpu(model.process_group):
                model.reducer._update_process_group(group := ThroughPython(model.process_group))
                groups[model] = group

        return method

    @functools.wraps(register_builtin)
    def _register_builtin_comm_hook(model: Any, *args: Any, **kwargs: Any) -> None:
        """A hook in C++ keeps the reducer's group, and reads results that only a real one gives."""
        model.reducer._update_process_group(model.process_group)
        register_builtin(model, *args, **kwargs)

    ddp._ddp_init_helper = then_lead(ddp._ddp_init_helper)
    ddp._update_process_group = then_lead(ddp._update_process_group)
    ddp._register_builtin_comm_hook = _register_builtin_comm_hook


def _is_far(store: Any) -> bool:
    """If every rank is near the store, all are near each other."""

    def round_trip() -> float:
        began = time.monotonic()
        store.check(["wiretrain/ping"])
        return time.monotonic() - began

    return all(round_trip() >= NEAR_SECONDS for _ in range(PINGS))


class Vote:
    """Ranks must cut alike, yet one may have another torch or an older supervisor, and know nothing of this.

    Each votes before it connects to the others, and counts afterwards. So all count the same votes, and
    none waits for one.
    """

    def __init__(self, store: Any, size: int, count: int) -> None:
        self._store, self._wanted = store, "wiretrain/pieces/wanted"
        self._able = [f"wiretrain/pieces/{count}/{rank}" for rank in range(size)]

    def cast(self, rank: int, *, wants: bool) -> None:
        if wants:
            self._store.set(self._wanted, "")
        self._store.set(self._able[rank], "")
        self._store.check([self._wanted])  # Unlike `set`, this waits for the store, which answers in order.

    def has_passed(self) -> bool:
        return bool(self._store.check([self._wanted, *self._able]))


def _is_tried(version: str) -> bool:
    return OLDEST_TORCH <= tuple(map(int, version.split(".")[:2])) <= NEWEST_TORCH


def patch(ddp: Any) -> None:
    is_auto = os.environ[SETTING] == "auto"
    if not dist.is_gloo_available() or (is_auto and not _is_tried(torch.__version__)):
        return
    count = AUTO_COUNT if is_auto else int(os.environ[SETTING])
    gloo: Any = dist.ProcessGroupGloo
    connect, cutter = gloo.__init__, Cutter(ddp)

    @functools.wraps(connect)
    def __init__(backend: Any, *args: Any, **kwargs: Any) -> None:
        if is_default_group := not dist.is_initialized():
            cutter.cut_into(1)  # A new default group must agree on the pieces anew.
        interfaces = os.environ.get("GLOO_SOCKET_IFNAME")
        is_as_torch_calls_it = len(args) == 3 and [name for name in kwargs if kwargs[name]] == ["timeout"]
        # A group that connects lazily returns before all ranks have said whether they can cut.
        if not is_as_torch_calls_it or not interfaces or "TORCH_GLOO_LAZY_INIT" in os.environ:
            connect(backend, *args, **kwargs)
            return
        store, rank, size = args
        options = gloo._Options()
        options._devices = [gloo.create_device(interface=name) for name in interfaces.split(",")]
        options._threads = max(count, 2 * len(options._devices))
        options._timeout = kwargs["timeout"]
        if not is_default_group or size == 1:
            connect(backend, store, rank, size, options)
            return
        vote = Vote(store, size, count)
        vote.cast(rank, wants=not is_auto or _is_far(store))
        connect(backend, store, rank, size, options)
        if vote.has_passed():
            cutter.cut_into(count)
            if rank == 0:
                print(f"wiretrain: Gloo sends large all-reduces in up to {count} pieces.", file=sys.stderr)

    gloo.__init__ = __init__
