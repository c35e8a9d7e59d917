"""Tells this node's mirror when a worker is between two saves. It never waits for a copy."""

from __future__ import annotations

import _thread
import atexit
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from .events import fail
from .vitals import current_frames

FOLDER = "WIRETRAIN_CHECKPOINT_DIR"
# Looks may take this share of the time, once those of the first steps have taken so many seconds.
SHARE, FREE_SECONDS = 0.01, 0.5
SHORTEST_STEP_SECONDS = 1e-6
IDLE_FILES = ("/queue.py", "/concurrent/futures/thread.py")  # Where a pool's thread waits for its next task.
# A thread that is busy for longer may never end, as one that writes a status file. Then only its files tell.
LONGEST_WRITE_SECONDS = 60
LONGEST_WAIT_SECONDS = 5  # For the node's slower workers.


class Worker:
    def __init__(self) -> None:
        self.steps = 0
        self._writers: dict[int, float] = {}  # Since when each thread has written in the folder.
        self._written: set[str] = set()  # Since the last step.
        self._interrupted: set[str] = set()
        self._stepped: set[int] = set()
        self._costs = deque([0.0], maxlen=5)
        self._spent = self._left_at = self._waits_from = 0.0
        self._next = 1  # The step at which it has told the mirror that it will look.
        self._failed_at = -math.inf  # When a wait was last in vain.
        self._is_blind = self._is_told = False

    def note_write(self, name: str) -> None:
        self._writers.setdefault(_thread.get_ident(), time.monotonic())
        self._written.add(name)
        self._interrupted.discard(name)

    def handle_sigterm(self, handler: Callable[..., object], *args: object) -> None:
        """A handler that exits may have come between two files of a save, or into one."""
        self._is_told = True
        self._interrupted |= self._written
        handler(*args)
        self._interrupted.clear()

    def after_step(self, optimizer: object) -> None:
        """With several optimizers, the first of each round counts.

        Short steps are looked at only if a high power of two divides their number, so all workers share some.
        """
        is_next = not self._stepped or id(optimizer) in self._stepped
        self._stepped = {id(optimizer)} if is_next else self._stepped | {id(optimizer)}
        if not is_next or self._is_blind:
            return
        self.steps, began, cuda = self.steps + 1, time.monotonic(), sys.modules["torch"].cuda
        self._written, self._interrupted = set(), set()
        if self.steps == 1:
            self._leave_at_exit()
        self._is_blind = cuda.is_initialized() and cuda.is_current_stream_capturing()
        cost = sorted(self._costs)[len(self._costs) // 2] if self._spent >= FREE_SECONDS else 0
        stride = 1
        while stride * max(began - self._left_at, SHORTEST_STEP_SECONDS) * SHARE < cost:
            stride *= 2
        if self.steps == self._next or self.steps % stride == 0 or self._is_blind:
            self._next = (self.steps // stride + 1) * stride
            self._costs.append(self._look(began))
            self._spent += self._costs[-1] * (self.steps > 1)  # The first has imports to wait for.
        self._left_at = time.monotonic()

    def _look(self, began: float) -> float:
        """Return the seconds lost. Waiting for a slower worker loses none, as the next collective would."""
        early_at = asked_at = began
        while self._is_early() and began >= self._waits_from:
            now = time.monotonic()
            if now - began > LONGEST_WAIT_SECONDS:  # Any two such waits get the looks' share of the time.
                self._waits_from = self._failed_at + 2 * LONGEST_WAIT_SECONDS / SHARE
                self._failed_at = now
                return now - asked_at
            time.sleep(now - asked_at)  # So that the mirror has as much time for the others.
            if self._written:  # By a signal's handler, so this worker is no longer between two saves.
                break
            early_at, asked_at = asked_at, time.monotonic()
        return time.monotonic() - early_at

    def _is_early(self) -> bool:
        request = {"worker": os.getpid(), "step": self.steps, "next": self._next, "is_last": self._is_blind}
        looked = ask("STEP", is_writing=self._is_writing(), **request)
        return bool(looked and looked["is_early"])

    def _is_writing(self) -> bool:
        self._writers.pop(_thread.get_ident(), None)
        for thread in list(self._writers):
            if _is_idle(current_frames().get(thread)):
                del self._writers[thread]
        return time.monotonic() - max(self._writers.values(), default=-math.inf) < LONGEST_WRITE_SECONDS

    def _leave_at_exit(self) -> None:
        pid, exit_now = os.getpid(), os._exit

        def leave() -> None:
            if os.getpid() == pid and not hasattr(sys, "last_value") and not self._is_writing():
                ask("LEFT", worker=pid, is_told=self._is_told, interrupted=sorted(self._interrupted))

        def leave_now(status: int) -> None:
            leave()
            exit_now(status)

        atexit.register(leave)
        os._exit = leave_now  # type: ignore[assignment]


WORKER = Worker()
os.register_at_fork(after_in_child=partial(Worker.__init__, WORKER))


def after_step(optimizer: object, *_: object) -> None:
    if not sys.modules["torch"].compiler.is_compiling():
        WORKER.after_step(optimizer)


def ask(name: str, /, **request: object) -> Any:
    """None if the mirror has gone, as the attempt is over."""
    # Not at the top, as it would delay the start of each Python.
    from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import messages, mirrors

    from ..transport.dial import dial_local

    call = getattr(mirrors, name)
    with suppress(OSError), dial_local("mirror", None) as connection, connection.makefile("rb") as reader:
        connection.sendall(call.encode(request))
        try:
            return call.read_answer(reader)
        except messages.Refused as error:  # The script might take an OSError for a file that is not there.
            fail(f"cannot share {os.environ[FOLDER]} with the other hosts: {error}")
    return None


def _is_idle(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_filename.endswith("/threading.py"):
        frame = frame.f_back
    return frame is None or frame.f_code.co_filename.endswith(IDLE_FILES)
