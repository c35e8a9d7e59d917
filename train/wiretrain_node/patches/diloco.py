"""Applies job_compression=diloco to every DDP model of a script that knows nothing of it."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from .events import refuse, say, tell

if TYPE_CHECKING:
    from .diloco_model import Model

OLDEST_TORCH, NEWEST_TORCH = (2, 6), (2, 14)
OTHER_WAY = "Leave it out, or choose another job_compression."


def check_torch(setting: str) -> None:
    version = sys.modules["torch"].__version__
    if not OLDEST_TORCH <= tuple(map(int, version.split(".")[:2])) <= NEWEST_TORCH:
        oldest, newest = (".".join(map(str, each)) for each in (OLDEST_TORCH, NEWEST_TORCH))
        refuse(
            f"{setting} needs a torch from {oldest} to {newest}, not {version}. Choose another node_image."
        )
    try:
        __import__("wiretrain_torch.rounds")
    except ImportError:
        refuse(f"{setting} needs a newer wiretrain_torch than the job's own copy. Update or delete that.")


def patch(ddp: Any) -> None:
    """torch is still being imported, so all that needs it waits for the first model."""
    models: WeakKeyDictionary[object, Model] = WeakKeyDictionary()  # Not in the model, which may be pickled.
    initialize, forward, get_state = ddp.__init__, ddp.forward, ddp.__getstate__

    @functools.wraps(initialize)
    def __init__(model: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(initialize).bind(model, *args, **kwargs)
        if reason := _reason_to_leave_alone(model, given.arguments):
            say(f"job_compression leaves a model alone, as {reason}.")
            tell(remark=f"job_compression=diloco left a model alone, as {reason}.", topic="diloco")
            initialize(model, *args, **kwargs)
            return
        check_torch("job_compression=diloco")
        from .diloco_model import Model, before_forward, hosts_for

        hosts = hosts_for(given.arguments["module"])
        given.arguments["process_group"] = hosts.own
        initialize(*given.args, **given.kwargs)
        models[model] = Model(model, hosts)
        prepare[:] = [before_forward]

    prepare: list[Callable[[Any, Any], None]] = []

    @functools.wraps(forward)
    def forward_after_the_outer_step(model: Any, *args: Any, **kwargs: Any) -> Any:
        for each in prepare:
            each(model, models)
        return forward(model, *args, **kwargs)

    @functools.wraps(get_state)
    def __getstate__(model: Any) -> Any:
        """DDP refuses to be copied or saved with another group than the default one."""
        group = model.process_group
        try:
            model.process_group = sys.modules["torch.distributed"].group.WORLD if model in models else group
            return get_state(model)
        finally:
            model.process_group = group

    def refusing(method: Callable[..., Any], what: str) -> Callable[..., Any]:
        @functools.wraps(method)
        def guarded(model: Any, *args: Any, **kwargs: Any) -> Any:
            if model in models:
                refuse(f"job_compression=diloco does not work with {what}. {OTHER_WAY}")
            return method(model, *args, **kwargs)

        return guarded

    ddp.__init__, ddp.forward, ddp.__getstate__ = __init__, forward_after_the_outer_step, __getstate__
    ddp.join_hook = refusing(ddp.join_hook, "DDP's join, as all hosts must take the same number of steps")
    ddp.register_comm_hook = refusing(ddp.register_comm_hook, "a model's own communication hook")


def _reason_to_leave_alone(model: Any, arguments: Mapping[str, object]) -> str | None:
    dist = sys.modules["torch.distributed"]
    if getattr(model, "compresses_itself", False):
        return "the DiLoCo helper has its own"
    if arguments.get("device_mesh") or arguments.get("process_group") not in (None, dist.group.WORLD):
        return "it has a process group of its own"
    if dist.get_world_size() == int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
        return "all workers are on one host"
    return None
