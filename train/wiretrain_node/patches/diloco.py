"""Applies job_compression=diloco to every DDP or FSDP2 model of a script that knows nothing of it."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

from .diloco_saves import from_first_host
from .events import OTHER_WAY, refuse, say, tell

OLDEST_TORCH, NEWEST_TORCH = (2, 6), (2, 14)

_loaded: list[ModuleType] = []  # diloco_model, from the first model on, as it needs torch.


def check_torch(setting: str) -> None:
    version = sys.modules["torch"].__version__
    if not OLDEST_TORCH <= tuple(map(int, version.split(".")[:2])) <= NEWEST_TORCH:
        oldest, newest = (".".join(map(str, each)) for each in (OLDEST_TORCH, NEWEST_TORCH))
        refuse(
            f"{setting} needs a torch from {oldest} to {newest}, not {version}. Choose another node_image."
        )
    try:
        __import__("wiretrain_torch.diloco.outer")
    except ImportError:
        refuse(f"{setting} needs a newer wiretrain_torch than the job's own copy. Update or delete that.")


def keep_to_host(initialize: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """Give DDP a group of this host's workers, so that no gradient crosses the link."""
    given = inspect.signature(initialize).bind(model, *args, **kwargs)
    group, world = given.arguments.get("process_group"), sys.modules["torch.distributed"].group.WORLD
    if getattr(model, "compresses_itself", False):
        _leave_alone("the DiLoCo helper has its own")
    elif given.arguments.get("device_mesh") or group not in (None, world):
        _leave_alone("it has a process group of its own")
    elif models := _models():
        given.arguments["process_group"] = models.hosts(list(given.arguments["module"].parameters())).own
        models.retire(given.arguments["module"])
        initialize(*given.args, **given.kwargs)
        models.adopt(model)
        return
    initialize(model, *args, **kwargs)


def shard_within_host(fully_shard: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """Give FSDP2 a mesh of this host's workers, in place of one of all."""
    dist, mesh = sys.modules["torch.distributed"], kwargs.get("mesh")
    if not dist.is_initialized():  # FSDP2 would.
        dist.init_process_group()
    if kwargs.get("dp_mesh_dims") or (mesh is not None and mesh.size() != dist.get_world_size()):
        _leave_alone("it is sharded over a mesh of its own")
    elif models := _models():
        result = fully_shard(module, *args, **{**kwargs, "mesh": models.mesh_like(mesh)})
        models.adopt_sharded(module if isinstance(module, list) else [module])
        return result
    return fully_shard(module, *args, **kwargs)


def step_before_forward(forward: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    for models in _loaded:
        models.before_forward(model)
    return forward(model, *args, **kwargs)


def note_barrier(barrier: Callable[..., Any], group: Any = None, *args: Any, **kwargs: Any) -> Any:
    if _loaded and group in (None, sys.modules["torch.distributed"].group.WORLD):
        _loaded[0].note_barrier()
    return barrier(group, *args, **kwargs)


def save_one_hosts_model(create_global_plan: Callable[..., Any], planner: Any, all_plans: Any) -> Any:
    if _loaded and len(all_plans) == sys.modules["torch.distributed"].get_world_size():
        all_plans = from_first_host(all_plans, _loaded[0].hosts().ranks[0])
    return create_global_plan(planner, all_plans)


def allow_copies(get_state: Callable[[Any], Any], model: Any) -> Any:
    """DDP refuses to be copied or saved with another group than the default one."""
    group = model.process_group
    try:
        model.process_group = sys.modules["torch.distributed"].group.WORLD if _is_adopted(model) else group
        return get_state(model)
    finally:
        model.process_group = group


def _refuse(what: str, method: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_adopted(model):
        refuse(f"job_compression=diloco does not work with {what}. {OTHER_WAY}")
    return method(model, *args, **kwargs)


refuse_join = partial(_refuse, "DDP's join, as all hosts must take the same number of steps")
refuse_hook = partial(_refuse, "a model's own communication hook")


def _is_adopted(model: Any) -> bool:
    return any(model in models.MODELS for models in _loaded)


def _models() -> ModuleType | None:
    if sys.modules["torch.distributed"].get_world_size() == int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
        _leave_alone("all workers are on one host")
        return None
    check_torch("job_compression=diloco")
    from . import diloco_model

    _loaded[:] = [diloco_model]
    return diloco_model


@cache
def _leave_alone(reason: str) -> None:
    say(f"job_compression leaves a model alone, as {reason}.")
    tell(remark=f"job_compression=diloco left a model alone, as {reason}.", topic="diloco")
