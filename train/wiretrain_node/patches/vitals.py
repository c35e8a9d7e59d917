"""A thread in each worker that tells the supervisor once a second how far the worker is, and where.

It only looks: at the counters that torch keeps anyway, and at the main thread's frames, never their values.
"""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import gc
import json
import os
import signal
import sys
import time
import zlib
from contextlib import suppress
from types import FrameType
from typing import Any

from . import outcomes
from .events import tell
from .motion import Motion
from .timing import CLOCK

WATCHED = "WIRETRAIN_WATCHED"  # The worker's process id, as its children inherit RANK but are no workers.
SAMPLE_SECONDS, TELL_SECONDS = 0.1, 1.0
TOLD_BYTES = 4000  # A write of up to 4096 bytes to a pipe is never mixed with another's.
TOLD_GROUPS = 64
USERS_FOLDER = "/job/src/"
COLLECTIVE_FILES = ("torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py")
COLLECTIVE_FUNCTIONS = ("_distributed_broadcast_coalesced", "_verify_param_shape_across_processes")
# They wait for other hosts.
EXCHANGE_FILES = ("diloco/rounds.py", "patches/islands/island.py", "patches/islands/local_rank_0.py")

_watched: set[int] = set()


def start() -> None:
    """Call it on the thread that trains."""
    if os.getpid() in _watched:
        return
    _watched.add(os.getpid())
    outcomes.count()
    os.environ[WATCHED] = str(os.getpid())
    # For when C code holds the GIL and the thread cannot run. SIGURG does nothing without a handler.
    with suppress(OSError):
        dumps = os.path.join(os.path.dirname(os.environ["WIRETRAIN_EVENTS_PIPE"]), "dumps")
        faulthandler.register(signal.SIGURG, os.open(dumps, os.O_WRONLY | os.O_NONBLOCK))
    tell(vitals=_vitals(sys._getframe(1), 0))  # It may be stuck before the thread first runs.
    busy = _thread.allocate_lock()
    # A thread that Python ends inside a call to torch aborts the process.
    atexit.register(_stop, busy, os.getpid())
    motion = Motion(is_main=_thread.get_native_id() == os.getpid())
    busy.acquire()
    _thread.start_new_thread(_watch, (_thread.get_ident(), busy, motion))
    with busy:  # Until the thread runs, as one that starts while Python ends can crash the process.
        pass


def _stop(busy: _thread.LockType, pid: int) -> None:
    if os.getpid() == pid and busy.acquire(timeout=1):
        tell(vitals=_vitals(sys._getframe(), 0))


def _watch(thread: int, busy: _thread.LockType, motion: Motion) -> None:
    busy.release()
    sampled_at, told_at = time.monotonic(), 0.0
    while True:
        time.sleep(SAMPLE_SECONDS)
        now = time.monotonic()
        with busy:
            frames = current_frames()
            del frames[_thread.get_ident()]
            motion.sample(frames)
            frame = frames.get(thread)
            if CLOCK.began and _where(frame) == "collective":
                CLOCK.collectives += now - max(sampled_at, CLOCK.began)
            if now - told_at >= TELL_SECONDS:
                told_at = now
                tell(vitals=_vitals(frame, motion.moves))
            del frame, frames  # They hold the script's tensors.
        sampled_at = now


def current_frames() -> dict[int, FrameType]:
    """Python 3.11 before 3.11.9 can deadlock if it collects garbage inside _current_frames."""
    if not ((3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled()):
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def _where(frame: FrameType | None) -> str:
    if frame is None:
        return "own"
    code, outer = frame.f_code, frame
    for _ in range(6):
        if outer.f_code.co_filename.endswith(EXCHANGE_FILES):
            return "exchange"
        outer = outer.f_back or outer
    if code.co_filename.endswith(COLLECTIVE_FILES) or code.co_name in COLLECTIVE_FUNCTIONS:
        return "collective"
    return "own"


def _vitals(frame: FrameType | None, moves: int) -> dict[str, object]:
    """The contract's Vitals, whose import would delay the start of each worker."""
    given, counts = os.environ.get("RANK", ""), _collectives()
    rank, default, groups = int(given) if given.isdecimal() else 0, None, {}
    with suppress(AttributeError, KeyError, RuntimeError):
        default = _world().default_pg
        rank = default.rank()
        groups = {_name_of(group): counts[group] for group in list(counts)[:TOLD_GROUPS]}
    stack, own_line = _stack(frame)
    vitals = {
        "pid": os.getpid(),
        "rank": rank,
        "steps": CLOCK.steps,
        "collectives": counts.get(default, 0),
        "groups": groups,
        "moves": moves,
        "where": _where(frame),
        "diloco": bool(CLOCK.exchanges),
        "seconds": time.monotonic() - CLOCK.began if CLOCK.began else 0,
        "waited": CLOCK.gradients + sum(waited() for waited in CLOCK.exchanges),
        "in_collectives": CLOCK.collectives,
        "own_line": own_line,
    }
    return {**vitals, "stack": _shortened(stack, TOLD_BYTES - len(json.dumps(vitals)))}


def _world() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]._world


def _collectives() -> dict[Any, int]:
    """How many have begun in each group. The counters are private, and some backends have none."""
    counts = {}
    with suppress(AttributeError, KeyError):
        for group in list(_world().pg_map):
            with suppress(RuntimeError, ValueError):
                counts[group] = group._get_sequence_number_for_group()
    return counts


def _name_of(group: Any) -> str:
    """The same on all of its ranks. The groups that one split makes may share torch's own name."""
    name = f"{_world().pg_names[group]} {next(iter(_world().pg_group_ranks[group]))}"
    return f"{zlib.crc32(name.encode()):x}"


def collectives_across_hosts() -> int | None:
    """How many have begun in the groups that are larger than this host. None if there is no such group."""
    with suppress(RuntimeError, ValueError):
        own = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        counts = [count for group, count in _collectives().items() if group.size() > own]
        return sum(counts) if counts else None
    return None


def _stack(frame: FrameType | None) -> tuple[list[str], str]:
    """The outermost call first, as in a traceback, and the innermost that is in the user's own files."""
    lines, own_line = [], ""
    while frame:
        _, library, path = frame.f_code.co_filename.rpartition("-packages/")
        lines.append(f"{path.removeprefix(USERS_FOLDER)[-200:]}:{frame.f_lineno} {frame.f_code.co_name[:80]}")
        if not (own_line or library) and path.startswith(USERS_FOLDER):
            own_line = lines[-1]
        frame = frame.f_back
    return lines[::-1], own_line


def _shortened(lines: list[str], room: int) -> list[str]:
    """Leaves out the middle."""
    kept = len(lines)
    while kept and len(json.dumps(lines)) > room:
        kept = kept * 3 // 4
        lines = [*lines[: kept // 2], "...", *lines[len(lines) - kept // 2 :]]
    return lines
