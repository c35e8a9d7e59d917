"""Runs an island's Replica on two threads: one calls the round coordinator, and one does as told."""

from __future__ import annotations

import math
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Refused
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import (
    SYNC,
    IslandSettings,
    Training,
)

from ...transport import calls
from ..events import say, tell
from .outer_state import OuterState
from .replica import STATE, Download, Replica

RETRY_SECONDS, PARTING_SECONDS = 0.5, 5
# Quantising a large model can outlast the timeout, so allow this many timeouts for it.
TIMEOUTS_FOR_AN_UPDATE = 3


class SyncClient:
    def __init__(self, outer: OuterState, settings: IslandSettings, training: Callable[[], Training]) -> None:
        self.replica = Replica(settings, outer, publish=outer.publish, say=say, tell=tell)
        self.lock = threading.Lock()  # Around each change of the outer state or the replica.
        self.at_work_since = math.inf  # While the thread that trains has the lock.
        self.news = threading.Event()  # The coordinator should hear of the replica's state at once.
        self._outer, self._timeout, self._training = outer, settings["timeout"], training
        self._is_parting, self._responded = False, threading.Event()
        self._calling, self._working = (
            threading.Thread(target=self._guarded, args=(loop,), name="islands", daemon=True)
            for loop in (self._keep_calling, self._keep_working)
        )

    def start(self) -> None:
        self._calling.start()
        self._working.start()

    def part(self) -> None:
        """A thread that Python ends inside a call to torch aborts the process, so wait for these."""
        self._is_parting = True
        self.news.set()
        self._responded.set()
        self._working.join()
        self._calling.join(PARTING_SECONDS)

    def _guarded(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except (ConnectionError, Refused):  # Another worker has ended, or has told of its failure.
            self._is_parting = True
        except Exception as error:  # Or the island would train alone, and no one would know.
            traceback.print_exc()
            tell(problem=f"its part in the rounds has failed: {error!r}")

    def _keep_calling(self) -> None:
        """On another thread than the transfers, so that a slow one never looks like a lost island."""
        while True:
            self.news.clear()
            is_last, pause, asked_at = self._is_parting, RETRY_SECONDS, time.monotonic()
            is_stuck = asked_at - self.at_work_since > TIMEOUTS_FOR_AN_UPDATE * self._timeout
            request = self.replica.request(self._training(), rests=is_last or is_stuck)
            with suppress(OSError, Refused):
                response = calls.ask(None, SYNC, request, timeout=self._timeout / 2)
                self.replica.hear(response, asked_at=asked_at)
                self._responded.set()
                pause = response["pause"]
            if is_last:
                return
            self.news.wait(pause)

    def _wants(self, download: Download, host: str) -> bool:
        return not self._is_parting and self.replica.wants(download, host)

    def _keep_working(self) -> None:
        replica = self.replica
        while self._responded.wait() and not self._is_parting:
            self._responded.clear()
            with self.lock:
                before, download = replica.local, replica.act()
            if download:
                fetched = self._outer.fetch(download, partial(self._wants, download))
                with self.lock:
                    replica.complete(download, fetched)
                if download.kind == STATE and not fetched:
                    time.sleep(RETRY_SECONDS)
            if replica.local is not before:
                self.news.set()
