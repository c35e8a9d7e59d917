"""A script's sitecustomize. It adds job_setup's packages and the job's patches, and runs the image's own.

It waits for the script to import torch: scripts set variables, such as CUDA_VISIBLE_DEVICES, that torch
must find as it loads.
"""

from __future__ import annotations

import atexit
import importlib.util
import os
import site
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

DDP_MODULE = "torch.nn.parallel.distributed"
LAUNCHER_MODULE = "torch.distributed.launcher.api"
GROUPS_MODULE = "torch.distributed.distributed_c10d"
OPTIMIZER_MODULE = "torch.optim.optimizer"
FOR_ISLANDS = {
    OPTIMIZER_MODULE: "watch_optimizers",
    "torch.distributed.algorithms.join": "refuse_joins",
    "torch.utils.data": "reseed_torch",
    "transformers.trainer_pt_utils": "reseed_transformers",
}
FOLDER = os.path.dirname(__file__)
# Gloo's threads take the GIL to drop a finished callback, and abort the process if Python is ending by then.
# torch has no way to wait for them.
PAUSE_AT_EXIT_SECONDS = 0.25


def _patch(name: str) -> ModuleType:
    sys.path.insert(0, archive := os.path.dirname(FOLDER))
    try:
        return importlib.import_module(f"wiretrain_node.patches.{name}")
    finally:
        sys.path.remove(archive)


def _patch_ddp(module: ModuleType) -> None:
    if not sys.modules["torch.distributed"].is_available():
        return
    if method := os.environ.get("WIRETRAIN_COMPRESSION"):
        _patch("diloco" if method == "diloco" else "compression").patch(module.DistributedDataParallel)
        atexit.register(time.sleep, PAUSE_AT_EXIT_SECONDS)
    if "WIRETRAIN_EVENTS_PIPE" in os.environ:
        _patch("timing").watch_models(module.DistributedDataParallel)


def _patch_islands(function: str, module: ModuleType) -> None:
    getattr(_patch("islands.hooks"), function)(module)


class AfterImport:
    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            self._then(module)

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]


def _await_torch() -> None:
    hooks = [AfterImport(DDP_MODULE, _patch_ddp)]
    if "WIRETRAIN_EVENTS_PIPE" in os.environ:
        hooks.append(AfterImport(LAUNCHER_MODULE, lambda api: _patch("one_world").guard_launcher(api)))
        hooks.append(AfterImport(GROUPS_MODULE, lambda c10d: _patch("one_world").watch_groups(c10d)))
        hooks.append(AfterImport(OPTIMIZER_MODULE, lambda module: _patch("timing").count_steps(module)))
        own = str(os.getpid())
        if "RANK" in os.environ and os.environ.get("WIRETRAIN_WATCHED", own) == own:
            _patch("vitals").start()
    if "WIRETRAIN_ROUNDS" in os.environ:
        hooks += [AfterImport(name, partial(_patch_islands, how)) for name, how in FOR_ISLANDS.items()]
    sys.meta_path[:0] = hooks


def _add_packages(folder: str) -> None:
    """Behind the standard library and ahead of the image's packages, also those from `pip install -e`."""
    paths, finders = list(sys.path), list(sys.meta_path)
    site.addsitedir(folder)
    sites = {*site.getsitepackages(), site.getusersitepackages()}
    first = next((index for index, path in enumerate(paths) if path in sites), len(paths))
    sys.path[:] = [*paths[:first], *(path for path in sys.path if path not in paths), *paths[first:]]
    sys.meta_path.sort(key=finders.__contains__)


def _run_the_images_own() -> None:
    sys.path.remove(FOLDER)
    spec = PathFinder.find_spec(__name__)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _await_torch()
    packages = os.environ.get("WIRETRAIN_PACKAGES", "")
    if f"/python{sys.version_info.major}.{sys.version_info.minor}/" in packages:
        _add_packages(packages)
    _run_the_images_own()
