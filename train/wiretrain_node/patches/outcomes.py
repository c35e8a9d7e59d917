"""How the workers of a job_command have ended, which its shell can hide, as `| tee log` does.

Each command line has a file whose last byte is its exit status, so a retry makes up for a crash. The name
begins with a dot until that Python, or one that it has started, turns out to be a worker or a launcher.
The supervisor reads them with `Channels.has_crash`.
"""

from __future__ import annotations

import atexit
import fcntl
import os
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

FOLDER = "WIRETRAIN_OUTCOMES"
OUTERMOST = "WIRETRAIN_OUTERMOST"  # The id of the first Python below the shell.
LINEAGE = "WIRETRAIN_LINEAGE"  # The id of that Python or of one that descends from it directly, and its file.
VANISHED = b"\xff"  # The status until there is another, so that of a process which a signal ends.

_is_counted = False


def start() -> None:
    if FOLDER not in os.environ:
        return
    pid = str(os.getpid())
    parent, _, name = os.environ.pop(LINEAGE, "").partition(" ")
    with suppress(OSError):  # This process may outlive the launch.
        if os.environ.setdefault(OUTERMOST, pid) == pid:
            _record_status(name := _own_name())
            parent = pid
        else:
            atexit.register(_record_exception, _path(_own_name()))
        if parent in (pid, str(os.getppid())):
            os.environ[LINEAGE] = f"{pid} {name}"


def count() -> None:
    """This Python is a worker or a launcher."""
    global _is_counted  # noqa: PLW0603
    _is_counted = True
    if name := os.environ.get(LINEAGE, "").partition(" ")[2]:
        with suppress(OSError):
            os.rename(_path(f".{name}"), _path(name))


def _record_status(name: str) -> None:
    """Python hides the status from atexit. glibc's on_exit passes it to a function, here to fputc."""
    import ctypes  # Not at the top, as only this Python needs it.

    with suppress(FileNotFoundError):
        os.unlink(_path(name))
    descriptor = os.open(_path(f".{name}"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(descriptor, VANISHED)
    fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    libc = ctypes.CDLL(None)
    libc.fdopen.restype = ctypes.c_void_p
    libc.on_exit(libc.fputc, ctypes.c_void_p(libc.fdopen(descriptor, b"a")))
    for way in ("_exit", "execv", "execve"):  # These pass on_exit by.
        setattr(os, way, partial(_leave, getattr(os, way), descriptor, os.getpid()))


def _leave(way: Callable[..., Any], descriptor: int, pid: int, *args: Any, **kwargs: Any) -> Any:
    if os.getpid() == pid:
        with suppress(OSError):
            os.write(descriptor, bytes([way.__name__ == "_exit" and any((*args, *kwargs.values()))]))
    return way(*args, **kwargs)


def _record_exception(path: str) -> None:
    """Frameworks such as Ray kill their healthy workers, so further in only an uncaught exception counts."""
    if _is_counted:
        with suppress(OSError), open(path, "wb") as file:
            file.write(bytes([hasattr(sys, "last_value")]))


def _own_name() -> str:
    seat = [os.getenv(name) for name in ("RANK", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES")]
    with open("/proc/self/cmdline", "rb") as words:
        return str(zlib.crc32(words.read() + repr(seat).encode()))


def _path(name: str) -> str:
    return os.path.join(os.environ.get(FOLDER, os.devnull), name)
