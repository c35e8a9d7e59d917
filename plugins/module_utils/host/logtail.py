"""Reads a launch's log from where an earlier call left off."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress

from ..contract.jobs import is_active
from ..contract.state import LaunchDir, StateDir
from ..contract.transfers import Tail
from . import supervisor_client

BATCH_BYTES = 1 << 20


def tail(
    state: StateDir,
    logs: LaunchDir,
    *,
    cursor: list[int] | None,
    seen: str | None,
    wait: float,
    quiet_in: Sequence[str] = (),
) -> Tail:
    """Wait for new lines, or for the job's detail to differ from `seen`. No cursor asks for no lines.

    In the states `quiet_in`, a new detail does not end the wait.
    """
    deadline = time.monotonic() + wait
    while True:
        # The record first: if it is final, then the log is complete.
        job = supervisor_client.current_job(state, supervisor_client.status(state))
        if job is None or job["launch"] != logs.root.name:
            job = logs.result.read()
        text, after = read(logs, cursor) if cursor else ("", [0, 0])
        news = job and job["detail"] != seen and job["state"] not in quiet_in
        if text or news or not is_active(job) or time.monotonic() > deadline:
            return Tail(job=job, text=text, cursor=after, more=bool(text and read(logs, after)[0]))
        time.sleep(0.1 if cursor else 0.5)


def read(logs: LaunchDir, cursor: list[int]) -> tuple[str, list[int]]:
    number, offset = cursor
    for segment in (segment for segment in logs.segments() if segment >= number):
        start = offset if segment == number else 0
        with suppress(FileNotFoundError), logs.segment(segment).open("rb") as stream:
            stream.seek(start)
            batch = stream.read(BATCH_BYTES)
            if whole_lines := batch[: batch.rfind(b"\n") + 1]:
                return whole_lines.decode(errors="replace"), [segment, start + len(whole_lines)]
    return "", cursor
