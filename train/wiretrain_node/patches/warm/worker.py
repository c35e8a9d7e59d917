"""Holds a worker back in its sitecustomize, with the script's first imports done, until its shim has orders.

Python then runs the script as it always does. If anything has changed that those imports could have noticed,
the process ends instead, and the shim starts a cold one.
"""

from __future__ import annotations

import json
import os
import site
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from importlib.util import find_spec

from .. import table
from . import imports, title

TITLE = "wiretrain: warm worker"
ACCEPTED = b"\0"
# What Python, the linker and native libraries read as they load, out of os.environ's sight.
READ_NATIVELY = ("PYTHON", "LD_", "LC_", "TORCH_", "PYTORCH_", "GLOO_", "OMP_", "KMP_", "MKL_", "OPENBLAS_")
READ_LATER = ("TORCH_NCCL_ASYNC_ERROR_HANDLING",)  # torchrun sets it.


class Preload:
    """What was imported ahead of the script, and all that this has depended on."""

    def __init__(self, script: str) -> None:
        self._script, self._folder, self._began = script, os.getcwd(), time.time()
        self._env, self._statements = dict(os.environ), imports.leading(script)
        self._paths = [*sys.path, site.getusersitepackages()]
        self._variables: set[str] = set()
        self._packages: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> None:
        """An editable install may lead into the job's code through a finder of its own."""
        if path is None:
            self._packages.add(name)
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            spec = next(
                filter(None, (f.find_spec(name, None) for f in later if hasattr(f, "find_spec"))), None
            )
            if spec and _lies_in(spec.origin or "", [self._folder]):
                os._exit(1)

    @contextmanager
    def watching(self) -> Iterator[None]:
        variables, plain = self._variables, type(os.environ)

        class Watched(plain):  # type: ignore[valid-type,misc]
            def __getitem__(self, name: str) -> object:
                variables.add(name)
                return super().__getitem__(name)

        sys.meta_path.insert(0, self)
        os.environ.__class__ = Watched
        yield
        os.environ.__class__ = plain
        sys.meta_path.remove(self)

    @property
    def is_possible(self) -> bool:
        sees_code = any(_lies_in(path, [self._folder]) for path in sys.path)
        return bool(self._statements) and not sees_code and not find_spec("usercustomize")

    def load(self) -> None:
        for statement in self._statements:
            exec(statement, {})

    def suits(self, script: str, env: Mapping[str, str]) -> bool:
        """Call it in the folder in which the script is to run."""
        home = [os.path.dirname(os.path.realpath(script))]
        return (
            (script, os.getcwd()) == (self._script, self._folder)
            and imports.leading(script)[: len(self._statements)] == self._statements
            and not any(PathFinder.find_spec(name, home) for name in self._packages)
            and not any(self._has_noticed(name, env) for name in {*env, *self._env})
            and not self._has_files_changed()
        )

    def adopt(self, env: Mapping[str, str]) -> None:
        """What the imports have done to the environment stays."""
        os.environ.update({name: value for name, value in env.items() if self._env.get(name) != value})

    def _has_noticed(self, name: str, env: Mapping[str, str]) -> bool:
        if name in self._env:  # Of wiretrain's own variables, the patches have only noted which are set.
            return name not in env or (env[name] != self._env[name] and not name.startswith("WIRETRAIN_"))
        return name in self._variables or (name.startswith(READ_NATIVELY) and name not in READ_LATER)

    def _has_files_changed(self) -> bool:
        """An installation changes a folder on the path, and an edit a module's file."""
        files = [vars(module).get("__file__") for module in list(sys.modules.values()) if module]
        paths = [*self._paths, *(file for file in files if file and _lies_in(file, self._paths))]
        return any(os.path.exists(path) and os.stat(path).st_ctime >= self._began for path in paths)


def stand_by(customize: Callable[[], None]) -> bool:
    """Return whether the script may run. `customize` is the image's own sitecustomize."""
    title.show([TITLE], os.environ)
    answer, printed = os.dup(1), os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR)
    _print_to(printed)
    preload = Preload(sys.argv[0])
    if not preload.is_possible:
        return False
    with preload.watching():
        patcher = table.install()
        customize()
        preload.load()
    if patcher.lost or _uses_gpu():  # A loss has to be told, and there is no attempt yet to hear it.
        return False
    orders = json.load(sys.stdin)
    command, env = orders["command"], orders["env"]
    os.chdir(orders["folder"])
    if not preload.suits(command[0], env):
        return False
    preload.adopt(env)
    words = [sys.executable, "-u", *command]
    sys.argv[:], getattr(sys, "orig_argv", [])[:] = command, words
    title.show(words, env)
    with open(answer, "wb") as shim, open(printed, "rb") as warnings, open(orders["output"], "ab") as output:
        shim.write(ACCEPTED)
        warnings.seek(0)
        output.write(warnings.read())
        _print_to(output.fileno())
    table.start()
    return True


def _print_to(descriptor: int) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _lies_in(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)


def _uses_gpu() -> bool:
    return any(os.path.realpath(link).startswith("/dev/nvidia") for link in os.scandir("/proc/self/fd"))
