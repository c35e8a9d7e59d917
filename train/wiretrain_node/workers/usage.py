"""What the job's processes and sockets have used so far, by the kernel's counters."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..health.monitor import Use
from .account import Account

TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")  # Version 2, 1.
MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def of_processes(pids: Collection[int], account: Account) -> dict[int, Use]:
    found = {}
    with _reading_as(account):
        for pid in pids:
            with suppress(OSError):  # It has ended.
                fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                found[pid] = Use(
                    parent=int(fields[1]),
                    cpu=sum(map(int, fields[11:13])) / TICKS_A_SECOND,
                    childrens_cpu=sum(map(int, fields[13:15])) / TICKS_A_SECOND,
                    faults=int(fields[7]) + int(fields[9]),
                    io=_count(r"^[rw]char: (\d+)", f"/proc/{pid}/io"),
                )
    return found


def oom_kills() -> int:
    """Of this node's processes, whether the node's limit or the host's memory ran out."""
    return sum(_count(r"^oom_kill (\d+)", path) for path in OOM_COUNTERS)


def available_bytes() -> int:
    """A pod sees its machine's memory, of which it may use only a part."""
    rooms = (
        limit
        - _count(r"^(?:anon|shmem|total_rss|total_shmem) (\d+)", str(Path(path).with_name("memory.stat")))
        for path in MEMORY_LIMITS
        if (limit := _count(r"^(\d+)", path))
    )
    return min([_count(r"^MemAvailable: +(\d+)", "/proc/meminfo") << 10, *rooms])


def _count(pattern: str, path: str) -> int:
    with suppress(OSError):
        return sum(map(int, re.findall(pattern, Path(path).read_text(), re.M)))
    return 0


@contextmanager
def _reading_as(account: Account) -> Iterator[None]:
    """Without SYS_PTRACE, root may not read another user's /proc/PID/io. This changes only one thread."""
    libc = ctypes.CDLL(None)
    group, user = libc.setfsgid(account.gid), libc.setfsuid(account.uid)
    try:
        yield
    finally:
        libc.setfsuid(user)
        libc.setfsgid(group)
