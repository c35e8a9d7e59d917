"""Has a script's own calls on job_checkpoint_dir find what other hosts have written there.

Each call on a path in that folder first asks the mirror for it. Any other passes straight through.
"""

from __future__ import annotations

import builtins
import io
import os
import signal
import stat
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial, update_wrapper
from typing import Any

from . import vitals
from .saves import FOLDER, WORKER, ask

# Without a collective in between, other hosts are asked again after so many times as long as that took.
ASKING_FACTOR = 20
LONGEST_TRUST_SECONDS = 5

_lstat = os.lstat
_roots: list[str] = []
_appended: set[str] = set()
_asked: tuple[int | None, float] = (None, 0)  # The count of collectives then, and until when that holds.


class Wrapper:
    """Unlike a function, and like the builtin that it replaces, it is not bound as a class's attribute."""

    def __init__(self, module: Any, name: str, wrap: Callable[..., Any]) -> None:
        update_wrapper(self, original := getattr(module, name))
        self._place, self._call = (module.__name__, name), partial(wrap, original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._place[1]


class Elsewhere:
    """What os.scandir yields for a file that lies only on another host."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def is_file(self, **_: bool) -> bool:
        return True

    def is_dir(self, **_: bool) -> bool:
        return False

    is_symlink = is_junction = is_dir

    def stat(self, **_: bool) -> os.stat_result:
        return os.stat(self.path)


class Entries(Iterator[Any]):
    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> Entries:
        return self

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


def start() -> None:
    folder = os.environ[FOLDER]
    _roots[:] = {f"{folder}/", f"{os.path.realpath(folder)}/"}


def install() -> None:
    wraps: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(("stat", "lstat", "access", "readlink"), read_first),
        **dict.fromkeys(("remove", "unlink"), _remove),
        **dict.fromkeys(("rename", "replace"), _rename),
        "open": _open_descriptor,
        "mkdir": _make_folder,
        "rmdir": _remove_folder,
        "listdir": _list,
        "scandir": _scan,
    }
    accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)  # Until Python 3.10.
    for name, wrap in wraps.items():
        original, wrapper = getattr(os, name), Wrapper(os, name, wrap)
        wrapper.__module__ = "os"
        for owner in (os, accessor):
            if getattr(owner, name, None) is original:
                setattr(owner, name, wrapper)
        for able in (
            os.supports_dir_fd,
            os.supports_fd,
            os.supports_follow_symlinks,
            os.supports_effective_ids,
        ):
            able.update([wrapper] * (original in able))
    builtins.open = io.open = wrapper = Wrapper(io, "open", _open)
    wrapper.__module__ = "io"
    signal.signal = Wrapper(signal, "signal", _set_handler)


def read_first(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (name := _name_of(args, kwargs)) is not None and not _is_folder(name):
        _need(name, "read")
    return call(*args, **kwargs)


def write_second(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (name := _name_of(args[1:], kwargs)) is not None:
        _before_writing(name)
    return call(*args, **kwargs)


def _set_handler(call: Callable[..., Any], signalnum: int, handler: Any) -> Any:
    is_watched = signalnum == signal.SIGTERM and callable(handler)
    return call(signalnum, partial(WORKER.handle_sigterm, handler) if is_watched else handler)


def _open(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (name := _name_of(args, kwargs)) is not None:
        mode = str(args[1] if len(args) > 1 else kwargs.get("mode", "r"))
        if "r" in mode:
            _need(name, "read")
        if "a" in mode and "b" not in mode and name not in _appended and _size_of(name):
            _appended.add(name)
            ask("APPENDS", name=name)
        if "r" not in mode or "+" in mode:
            _before_writing(name, is_save="a" not in mode)
    return call(*args, **kwargs)


def _open_descriptor(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (name := _name_of(args, kwargs)) is not None:
        flags = args[1] if len(args) > 1 else kwargs.get("flags", 0)
        if flags & os.O_CREAT:
            _before_writing(name, is_save=not flags & os.O_APPEND)
        elif not _is_folder(name):
            _need(name, "read")
    return call(*args, **kwargs)


def _make_folder(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if name := _name_of(args, kwargs):
        _before_writing(name, is_save=False)
    return call(*args, **kwargs)


def _list(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    absent, stale = _differences(args, kwargs)
    return [name for name in dict.fromkeys([*call(*args, **kwargs), *absent]) if name not in stale]


def _scan(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    absent, stale = _differences(args, kwargs)
    if not (absent or stale):
        return call(*args, **kwargs)
    folder = os.fspath(_path_in(args, kwargs) or ".")
    entries = [entry for entry in call(*args, **kwargs) if entry.name not in stale]
    present = {entry.name for entry in entries}
    return Entries([*entries, *(Elsewhere(folder, name) for name in absent if name not in present)])


def _remove(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return None if (name := _name_of(args, kwargs)) and _need(name, "remove")[0] else call(*args, **kwargs)


def _rename(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    source, target = _name_of(args, kwargs), _name_of(args[1:], kwargs)
    if source and not _is_folder(source):
        _need(source, "read")
    is_folder = source and _is_folder(source)
    call(*args, **kwargs)
    if target:
        WORKER.note_write(target)
    if is_folder:
        ask("MOVED", source=source, target=target or None, step=WORKER.steps)


def _remove_folder(call: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    call(*args, **kwargs)
    if name := _name_of(args, kwargs):
        ask("MOVED", source=name, target=None, step=WORKER.steps)


def _before_writing(name: str, *, is_save: bool = True) -> None:
    """Another host may have made the folder."""
    if is_save:
        WORKER.note_write(name)
    if name and not _is_folder(folder := os.path.dirname(name)):
        _need(folder, "read")


def _differences(args: tuple[Any, ...], kwargs: Mapping[str, object]) -> list[list[Any]]:
    """What a listing on this host lacks, and what it has too much."""
    path = _path_in(args, kwargs) or "."
    found = ([], []) if (name := _name_of((path,), {})) is None else _need(name, "list")
    return [list(map(os.fsencode, names)) if isinstance(path, bytes) else names for names in found]


def _need(name: str, purpose: str) -> tuple[list[str], list[str]]:
    global _asked  # noqa: PLW0603
    began, collectives = time.monotonic(), vitals.collectives_across_hosts()
    is_synchronised = collectives is None or collectives != _asked[0] or began > _asked[1]
    answer = ask("NEED", name=name, purpose=purpose, is_synchronised=is_synchronised)
    if is_synchronised:
        _asked = collectives, began + min(LONGEST_TRUST_SECONDS, (time.monotonic() - began) * ASKING_FACTOR)
    return (answer["names"], answer["stale"]) if answer else ([], [])


def _path_in(args: tuple[Any, ...], kwargs: Mapping[str, object]) -> Any:
    return (
        args[0] if args else next((kwargs[k] for k in ("path", "file", "filename", "f") if k in kwargs), None)
    )


def _name_of(args: tuple[Any, ...], kwargs: Mapping[str, object]) -> str | None:
    """The call's path within the folder, if it lies there."""
    if kwargs and any(value is not None for key, value in kwargs.items() if key.endswith("dir_fd")):
        return None
    try:
        path = f"{os.path.abspath(os.fsdecode(_path_in(args, kwargs)))}/"
    except (TypeError, OSError):  # A descriptor or a stream, or the working folder has gone.
        return None
    for root in _roots:
        if path.startswith(root):
            return path[len(root) : -1]
    return None


def _is_folder(name: str) -> bool:
    with suppress(OSError, ValueError):
        return stat.S_ISDIR(_lstat(_roots[0] + name).st_mode)
    return False


def _size_of(name: str) -> int:
    with suppress(OSError, ValueError):
        return _lstat(_roots[0] + name).st_size
    return 0
