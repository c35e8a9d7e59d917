"""Applies job_compression=diloco to every DDP model of a script that knows nothing of it."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from .events import OTHER_WAY, refuse, say, tell

if TYPE_CHECKING:
    from .diloco_model import Model

OLDEST_TORCH, NEWEST_TORCH = (2, 6), (2, 14)

_models: WeakKeyDictionary[object, Model] = WeakKeyDictionary()  # Not in the model, which may be pickled.
_before_forward: list[Callable[[Any, Any], None]] = []  # Filled by the first model, as it needs torch.


def check_torch(setting: str) -> None:
    version = sys.modules["torch"].__version__
    if not OLDEST_TORCH <= tuple(map(int, version.split(".")[:2])) <= NEWEST_TORCH:
        oldest, newest = (".".join(map(str, each)) for each in (OLDEST_TORCH, NEWEST_TORCH))
        refuse(
            f"{setting} needs a torch from {oldest} to {newest}, not {version}. Choose another node_image."
        )
    try:
        __import__("wiretrain_torch.quantise")
    except ImportError:
        refuse(f"{setting} needs a newer wiretrain_torch than the job's own copy. Update or delete that.")


def keep_to_host(initialize: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """Give DDP a group of this host's workers, so that no gradient crosses the link."""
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
    _models[model] = Model(model, hosts)
    _before_forward[:] = [before_forward]


def step_before_forward(forward: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    for each in _before_forward:
        each(model, _models)
    return forward(model, *args, **kwargs)


def allow_copies(get_state: Callable[[Any], Any], model: Any) -> Any:
    """DDP refuses to be copied or saved with another group than the default one."""
    group = model.process_group
    try:
        model.process_group = sys.modules["torch.distributed"].group.WORLD if model in _models else group
        return get_state(model)
    finally:
        model.process_group = group


def _refuse(what: str, method: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if model in _models:
        refuse(f"job_compression=diloco does not work with {what}. {OTHER_WAY}")
    return method(model, *args, **kwargs)


refuse_join = partial(_refuse, "DDP's join, as all hosts must take the same number of steps")
refuse_hook = partial(_refuse, "a model's own communication hook")


def _reason_to_leave_alone(model: Any, arguments: Mapping[str, object]) -> str | None:
    dist = sys.modules["torch.distributed"]
    if getattr(model, "compresses_itself", False):
        return "the DiLoCo helper has its own"
    if arguments.get("device_mesh") or arguments.get("process_group") not in (None, dist.group.WORLD):
        return "it has a process group of its own"
    if dist.get_world_size() == int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
        return "all workers are on one host"
    return None
