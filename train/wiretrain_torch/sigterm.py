"""Save when the job is stopped, even while this rank waits for a peer that will never answer."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

EXIT_STATUS = 128 + signal.SIGTERM
SIGNAL_SPREAD = 3.0  # Seconds by which a peer's SIGTERM may come before this rank's.
NO_SIGNAL = 0

log = logging.getLogger(__name__)


class SaveOnSigterm:
    """Within this context, SIGTERM calls `save` and ends the process with status 143.

    Python runs no signal handler while a collective blocks, so a thread saves. Change the state that
    `save` reads only under `held()`, and call no collective there or in `save`.
    """

    def __init__(self, save: Callable[[], object]) -> None:
        self._save = save
        self._lock = threading.Lock()
        self._whole = True
        self._listening = False

    def __enter__(self) -> SaveOnSigterm:
        # A stuck NCCL collective blocks the training stream, and any copy queued behind it.
        self._stream = torch.cuda.Stream() if _uses_gpu() else None  # type: ignore[no-untyped-call]
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._old_wakeup = signal.set_wakeup_fd(self._writer)
        self._old_handler = signal.signal(signal.SIGTERM, lambda *_: None)
        self._listening = True
        os.register_at_fork(after_in_child=self._stop_listening)  # Or a child's SIGTERM would count as ours.
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(error, RuntimeError):  # What a collective raises once a peer has gone.
                log.warning("Training was cut short: %s", error)
                self._thread.join(SIGNAL_SPREAD)
                with self._lock:
                    self._save_if_whole()
        finally:
            self._stop_listening()
            os.write(self._writer, bytes([NO_SIGNAL]))
            self._thread.join()
            os.close(self._reader)
            os.close(self._writer)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the save off. If the block raises, the state is half changed and is never saved."""
        _await_gpu()  # NCCL returns before the gradients arrive. Wait for them without the lock.
        with self._lock:
            was_whole, self._whole = self._whole, False
            yield
            _await_gpu()
            self._whole = was_whole

    def _stop_listening(self) -> None:
        if self._listening:
            self._listening = False
            signal.signal(signal.SIGTERM, self._old_handler or signal.SIG_DFL)
            signal.set_wakeup_fd(self._old_wakeup)

    def _watch(self) -> None:
        while (number := os.read(self._reader, 1)[0]) != signal.SIGTERM:
            if number == NO_SIGNAL:
                return
        with self._lock:
            try:
                self._save_if_whole()
                sys.stdout.flush()
            except Exception:
                log.exception("Saving on SIGTERM failed.")
            finally:
                os._exit(EXIT_STATUS)  # An orderly exit would wait for the collective.

    def _save_if_whole(self) -> None:
        if self._whole:
            with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
                self._save()


def _uses_gpu() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def _await_gpu() -> None:
    if _uses_gpu():
        torch.cuda.current_stream().synchronize()
