"""Sets what ps and /proc show of this process."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterable, Mapping

PR_SET_MM, PR_SET_MM_MAP = 35, 14
SAME_PROGRAM = -1


def show(words: Iterable[str], env: Mapping[str, str]) -> None:
    """This needs no privilege. Some sandboxes refuse it all the same, with an OSError."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    texts = []
    for entries in (words, map("=".join, env.items())):
        text = b"".join(os.fsencode(entry) + b"\0" for entry in entries)
        start = libc.malloc(len(text))
        ctypes.memmove(start, text, len(text))
        texts += [start, start + len(text)]
    with open("/proc/self/stat", "rb") as file:
        stat = dict(enumerate(file.read().rpartition(b")")[2].split(), 3))  # Numbered as in proc(5).
    code_data_heap = [int(stat[field]) for field in (26, 27, 45, 46, 47)]
    layout = struct.pack("11QPIi", *code_data_heap, libc.sbrk(0), int(stat[28]), *texts, 0, 0, SAME_PROGRAM)
    size, zero = ctypes.c_ulong(len(layout)), ctypes.c_ulong(0)
    if libc.prctl(PR_SET_MM, PR_SET_MM_MAP, layout, size, zero):
        raise OSError(ctypes.get_errno(), "cannot set the process's title")
