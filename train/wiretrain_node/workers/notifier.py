"""Runs job_notify. It does so beside the job, which never waits for it or hears of its failure."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    FINAL_STATES,
    JobRecord,
    describe,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA

from .account import OUTSIDERS, SPAWNING, Account

SECONDS = 60
KEPT_BYTES = 4096
_THREADS = ThreadPoolExecutor(8, thread_name_prefix="notify")  # So one that hangs holds up no other.
_PENDING: deque[Future[None]] = deque(maxlen=8)


class Notifier:
    def __init__(
        self,
        command: str,
        record: JobRecord,
        account: Account,
        env: Mapping[str, str],
        log: Callable[[list[str]], object],
    ) -> None:
        """`record` is what has been told already."""
        self._command, self._account, self._env, self._log = command, account, env, log
        self._told, self._is_stalled = _news(record), False

    def notice(self, record: JobRecord, *, speaks: bool = True) -> None:
        """A node that may come to lead keeps up in silence, so that it then repeats nothing."""
        if (news := _news(record)) != self._told and news:
            self._told = news
            if speaks:
                self._send(record, *news[:2])
        if speaks and "stall" in record and not self._is_stalled:
            self._send(record, "stalled", describe(record["stall"]))
        self._is_stalled = "stall" in record

    def _send(self, record: JobRecord, state: str, reason: str) -> None:
        told = {"WIRETRAIN_JOB": record["name"], "WIRETRAIN_STATE": state, "WIRETRAIN_REASON": reason}
        env = {**self._env, **told, "WIRETRAIN_ATTEMPT": str(record["attempt"])}
        _PENDING.append(_THREADS.submit(self._run, env))

    def _run(self, env: dict[str, str]) -> None:
        try:
            self._log(self._output(env))
        except (OSError, ValueError) as error:
            self._log([f"job_notify cannot run: {error}"])

    def _output(self, env: dict[str, str]) -> list[str]:
        with tempfile.TemporaryFile() as output:  # A pipe could be held open by what it leaves behind.
            with SPAWNING:
                command, folder = ["/bin/sh", "-c", self._command], NODE_DATA.current_src
                process = self._account.spawn(command, env=env, output=output, folder=folder)
                OUTSIDERS.add(process.pid)
            try:
                ending = (
                    f"job_notify exited with status {status}." if (status := process.wait(SECONDS)) else None
                )
            except subprocess.TimeoutExpired:
                ending = f"job_notify was killed after {SECONDS} s."
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            OUTSIDERS.discard(process.pid)
            output.seek(0)
            whole_lines = b"".join(output.readlines(KEPT_BYTES))  # Half a secret would not be masked.
        return [*whole_lines.decode(errors="replace").splitlines(), *filter(None, [ending])]


def is_busy() -> bool:
    return not all(notification.done() for notification in _PENDING)


def _news(record: JobRecord) -> tuple[str, str, int] | None:
    if record["state"] in FINAL_STATES:
        # A leader without a majority knows only its own end. The others may have gone on under another.
        return "cut_off" if record.get("reason") == "no_majority" else record["state"], record["detail"], 0
    return next((("restarting", last["cause"], last["attempt"]) for last in record["restarts"][-1:]), None)
