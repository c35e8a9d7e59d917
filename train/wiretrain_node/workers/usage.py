"""What the job's processes and sockets have used so far, by the kernel's counters."""

from __future__ import annotations

import ctypes
import os
import re
import subprocess
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..health.monitor import Use
from .account import Account

TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")  # Version 2, 1.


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


def of_sockets(*, but: Collection[int]) -> dict[str, int]:
    """The bytes that each TCP connection has carried, unless it has one of these ports."""
    listing = subprocess.run(["ss", "-Htin"], capture_output=True, text=True, check=False).stdout
    connections = re.findall(r"^\S+ +\d+ +\d+ +(\S+:(\d+) +\S+:(\d+)).*\n\s+(.*)", listing, re.M)
    return {
        ends: sum(map(int, re.findall(r"bytes_(?:acked|received):(\d+)", details)))
        for ends, own, other, details in connections
        if int(own) not in but and int(other) not in but
    }


def oom_kills() -> int:
    """Of this node's processes, whether the node's limit or the host's memory ran out."""
    return sum(_count(r"^oom_kill (\d+)", path) for path in OOM_COUNTERS)


def available_bytes() -> int:
    return _count(r"^MemAvailable: +(\d+)", "/proc/meminfo") << 10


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
