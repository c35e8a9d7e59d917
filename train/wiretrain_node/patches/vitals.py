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
from contextlib import suppress
from types import FrameType

from . import outcomes
from .events import tell
from .timing import CLOCK

WATCHED = "WIRETRAIN_WATCHED"  # The worker's process id, as its children inherit RANK but are no workers.
SAMPLE_SECONDS, TELL_SECONDS = 0.1, 1.0
STACK_BYTES = 3500  # A write of up to 4096 bytes to a pipe is never mixed with another's.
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
    tell(vitals=_vitals(sys._getframe(1)))  # It may be stuck before the thread first runs.
    busy = _thread.allocate_lock()
    # A thread that Python ends inside a call to torch aborts the process.
    atexit.register(_stop, busy, os.getpid())
    _thread.start_new_thread(_watch, (_thread.get_ident(), busy))


def _stop(busy: _thread.LockType, pid: int) -> None:
    if os.getpid() == pid and busy.acquire(timeout=1):
        tell(vitals=_vitals(sys._getframe()))


def _watch(thread: int, busy: _thread.LockType) -> None:
    sampled_at, told_at = time.monotonic(), 0.0
    while True:
        time.sleep(SAMPLE_SECONDS)
        now = time.monotonic()
        with busy:
            frame = frame_of(thread)
            if CLOCK.began and _where(frame) == "collective":
                CLOCK.collectives += now - max(sampled_at, CLOCK.began)
            if now - told_at >= TELL_SECONDS:
                told_at = now
                tell(vitals=_vitals(frame))
            del frame  # It holds the script's tensors.
        sampled_at = now


def frame_of(thread: int) -> FrameType | None:
    """Python 3.11 before 3.11.9 can deadlock if it collects garbage inside _current_frames."""
    if not ((3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled()):
        return sys._current_frames().get(thread)
    gc.disable()
    try:
        return sys._current_frames().get(thread)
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


def _vitals(frame: FrameType | None) -> dict[str, object]:
    """The contract's Vitals, whose import would delay the start of each worker."""
    rank, collectives, everywhere = _from_torch()
    return {
        "pid": os.getpid(),
        "rank": rank,
        "steps": CLOCK.steps,
        "collectives": collectives,
        "all_collectives": everywhere,
        "where": _where(frame),
        "on_gpu": getattr(sys.modules.get("torch.cuda"), "_initialized", False),
        "diloco": bool(CLOCK.exchanges),
        "seconds": time.monotonic() - CLOCK.began if CLOCK.began else 0,
        "waited": CLOCK.gradients + sum(waited() for waited in CLOCK.exchanges),
        "in_collectives": CLOCK.collectives,
        "stack": _stack(frame),
    }


def _from_torch() -> tuple[int, int, int]:
    """The rank, and the collectives begun in the default group and in all. The counters are private."""
    given = os.environ.get("RANK", "")
    rank, counts = int(given) if given.isdecimal() else 0, {}
    default = None
    with suppress(AttributeError, KeyError, RuntimeError):
        world = sys.modules["torch.distributed.distributed_c10d"]._world
        default = world.default_pg
        rank = default.rank()
        counts = {group: group._get_sequence_number_for_group() for group in list(world.pg_map)}
    return rank, counts.get(default, 0), sum(counts.values())


def collectives_across_hosts() -> int | None:
    """How many have begun in the groups that are larger than this host. None if there is no such group."""
    with suppress(AttributeError, KeyError, RuntimeError, ValueError):
        groups = list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)
        own = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        counts = [group._get_sequence_number_for_group() for group in groups if group.size() > own]
        return sum(counts) if counts else None
    return None


def _stack(frame: FrameType | None) -> list[str]:
    """The outermost call first, as in a traceback. Of a long one, the middle is left out."""
    lines = []
    while frame:
        name = frame.f_code.co_filename.rpartition("-packages/")[2].removeprefix("/job/src/")
        lines.append(f"{name[-200:]}:{frame.f_lineno} {frame.f_code.co_name[:80]}")
        frame = frame.f_back
    lines.reverse()
    kept = len(lines)
    while len(json.dumps(lines)) > STACK_BYTES:
        kept = kept * 3 // 4
        lines = [*lines[: kept // 2], "...", *lines[len(lines) - kept // 2 :]]
    return lines
