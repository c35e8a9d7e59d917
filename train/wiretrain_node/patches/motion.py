"""Tells Python that runs from Python that waits inside one call, which may keep a core just as busy."""

from __future__ import annotations

import _thread
import ctypes
import dis
from collections.abc import Mapping
from functools import lru_cache
from types import CodeType, FrameType

SEMAPHORE_BYTES = 64  # Twice those of a sem_t.


class Motion:
    """For a thread that samples the others' frames."""

    def __init__(self, *, is_main: bool) -> None:
        """Call it on the thread that trains, and say whether that is Python's main thread."""
        self.moves = 0  # The samples before which some thread had moved.
        self._main = _thread.get_ident() if is_main else 0
        self._places: dict[int, list[tuple[int, int]]] = {}
        self._c = ctypes.PyDLL(None)  # Its calls keep the GIL.
        self._c.calloc.restype = ctypes.c_void_p
        self._semaphore = ctypes.c_void_p(
            self._c.calloc(1, SEMAPHORE_BYTES)
        )  # Python may post it as it ends.
        self._c.sem_init(self._semaphore, 0, 0)
        self._is_asking = False

    def sample(self, frames: Mapping[int, FrameType]) -> None:
        self._places = {
            thread: [*self._places.get(thread, [])[-2:], (id(frame.f_code), frame.f_lasti)]
            for thread, frame in frames.items()
        }
        # A background thread that wakes now and then is seen in two places, and one at work in more.
        any_works = any(len(set(places)) > 2 for places in self._places.values())
        self.moves += any_works or (self._main in frames and self._main_works(frames[self._main]))

    def _main_works(self, frame: FrameType) -> bool:
        """If it waits for another thread, that one may be repeating a long call."""
        has_run = self._main_has_run() and not _is_empty_loop(frame.f_code, frame.f_lasti)
        return has_run or frame.f_code.co_filename.endswith("/threading.py")

    def _main_has_run(self) -> bool:
        """Samples alone would not do: an evaluation on a GPU is nearly always seen in the same wait.

        The main thread makes a pending call between two instructions, and the script sees nothing of it.
        """
        has_run = self._c.sem_trywait(self._semaphore) == 0
        if has_run or not self._is_asking:
            self._is_asking = self._c.Py_AddPendingCall(self._c.sem_post, self._semaphore) == 0
        return bool(has_run)


@lru_cache(maxsize=64)
def _is_empty_loop(code: CodeType, offset: int) -> bool:
    """Whether the instruction there ends a `while True: pass`."""
    if offset < 0 or not dis.opname[code.co_code[offset]].startswith("JUMP"):
        return False
    *before, jump = (each for each in dis.get_instructions(code) if each.offset <= offset)
    return jump.argval <= offset and all(
        each.opname == "NOP" for each in before if each.offset >= jump.argval
    )
