"""Checks and applies changes to a library as its modules are imported. table.py lists the changes."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple

from .events import refuse, say, tell


class Feature(NamedTuple):
    name: str
    loss: str  # What happens without it.
    is_required: bool = False  # The user has asked for it, so going on without it would be a wrong result.
    on_loss: Callable[[], None] | None = None


class Change(NamedTuple):
    """With neither `wrap` nor `hook`, the feature only relies on the target."""

    feature: Feature
    module: str
    attribute: str
    wrap: Callable[..., Any] | None = None  # Called in the target's place, with the target as first argument.
    hook: Callable[..., None] | None = None  # The target registers hooks, and is given this one.
    takes: tuple[str, ...] = ()  # Parameters that the target must have.


class Patcher:
    """A finder for sys.meta_path, which leaves the finding to the others and acts once a module has run."""

    def __init__(self, changes: Iterable[Change]) -> None:
        self._changes = list(changes)
        self.lost: set[Feature] = set()
        modules = [change.module for change in self._changes]
        self._awaited = dict.fromkeys([*modules, *(name.partition(".")[0] for name in modules)])

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in list(self._awaited):
            if name in sys.modules:
                self._after_import(name)

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._after_import(module.__name__)

            spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]

    def _after_import(self, name: str) -> None:
        if name not in self._awaited:
            return
        del self._awaited[name]
        # At once, before other modules import the targets by name.
        own = [change for change in self._changes if change.module == name]
        for change in own:
            if fault := _fault(change):
                self._lose(change, fault)
        wrappers: dict[str, list[Callable[..., Any]]] = {}
        for change in own:
            if change.wrap and change.feature not in self.lost:
                wrappers.setdefault(change.attribute, []).append(change.wrap)
        for attribute, functions in wrappers.items():
            _wrap(name, attribute, functions)
        if "." not in name:
            self._after_library(name)

    def _after_library(self, library: str) -> None:
        """A module that has moved is never imported under its old name, so look for those still awaited."""
        own = [change for change in self._changes if change.module.partition(".")[0] == library]
        for change in own:
            if change.module in self._awaited and not _is_there(change):
                self._lose(change, f"no module {change.module}")
        for change in own:
            if change.hook and change.module not in self._awaited and change.feature not in self.lost:
                _resolve(change.module, change.attribute)(change.hook)

    def _lose(self, change: Change, fault: str) -> None:
        feature, library = change.feature, change.module.partition(".")[0]
        cause = f"this {library} has {fault}"
        if feature.is_required:
            refuse(f"{feature.name} does not work, as {cause}: {feature.loss}. Choose another node_image.")
        if feature not in self.lost:
            self.lost.add(feature)
            say(remark := f"The job runs without {feature.name}, as {cause}: {feature.loss}.")
            tell(remark=remark, topic=feature.name)
            if feature.on_loss:
                feature.on_loss()


def _resolve(module: str, attribute: str) -> Any:
    return functools.reduce(getattr, filter(None, attribute.split(".")), sys.modules[module])


def _fault(change: Change) -> str | None:
    name = f"{change.module}.{change.attribute}"
    try:
        target = _resolve(change.module, change.attribute)
        missing = [each for each in change.takes if each not in inspect.signature(target).parameters]
    except (AttributeError, TypeError, ValueError):  # The last two: it is no longer a Python callable.
        return f"no {name}"
    return f"no parameter {missing[0]} in {name}" if missing else None


def _is_there(change: Change) -> bool:
    """Only what the user has asked for is worth the time of an import, which also checks the targets."""
    if change.feature.is_required:
        with suppress(ImportError):
            importlib.import_module(change.module)
        return change.module in sys.modules
    library, *packages, last = change.module.split(".")
    folders = [os.path.join(folder, *packages) for folder in getattr(sys.modules[library], "__path__", ())]
    return PathFinder.find_spec(last, folders) is not None


def _wrap(module: str, attribute: str, functions: list[Callable[..., Any]]) -> None:
    """Replace the target once, however many features change it. The first function is the innermost."""
    owner, _, name = attribute.rpartition(".")
    call = original = _resolve(module, attribute)
    for function in functions:
        call = functools.partial(function, call)

    @functools.wraps(original)
    def changed(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    setattr(_resolve(module, owner), name, changed)
