"""Reads a launch's log from where an earlier call left off."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from . import supervisor_client
from .formats import JobRecord, is_active
from .state import StateDir, log_segment, log_segments, read_document

BATCH_BYTES = 1 << 20


class Tail(TypedDict):
    job: JobRecord | None
    text: str
    cursor: list[int]  # Segment and offset.
    more: bool


def tail(
    state: StateDir,
    logs: Path,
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
        job = supervisor_client.current_job(state, supervisor_client.ask(state))
        if job is None or job["launch"] != logs.name:
            job = read_document(logs / "result.json")
        text, after = read(logs, cursor) if cursor else ("", [0, 0])
        news = job and job["detail"] != seen and job["state"] not in quiet_in
        if text or news or not is_active(job) or time.monotonic() > deadline:
            return Tail(job=job, text=text, cursor=after, more=bool(text and read(logs, after)[0]))
        time.sleep(0.1 if cursor else 0.5)


def read(logs: Path, cursor: list[int]) -> tuple[str, list[int]]:
    number, offset = cursor
    for segment in (segment for segment in log_segments(logs) if segment >= number):
        start = offset if segment == number else 0
        with suppress(FileNotFoundError), log_segment(logs, segment).open("rb") as stream:
            stream.seek(start)
            batch = stream.read(BATCH_BYTES)
            if whole_lines := batch[: batch.rfind(b"\n") + 1]:
                return whole_lines.decode(errors="replace"), [segment, start + len(whole_lines)]
    return "", cursor
