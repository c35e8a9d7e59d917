"""Reads a launch's log from where an earlier call left off."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress

from ..contract import queue_entries
from ..contract.jobs import is_active
from ..contract.schema import Invalid, parse
from ..contract.state import LaunchDir, StateDir
from ..contract.transfers import Tail, Turn
from . import supervisor_client

BATCH_BYTES = 1 << 20
SHOWN_AFTER_SKIP_BYTES = 16 << 10


def tail(
    state: StateDir,
    logs: LaunchDir,
    *,
    cursor: list[int] | None,
    seen: str | None,
    wait: float,
    quiet_in: Sequence[str] = (),
    keep_up: bool = False,
    bars: dict[str, str] | None = None,
) -> Tail:
    """Wait for new lines, or for the job's detail to differ from `seen`. No cursor asks for no lines.

    In the states `quiet_in`, a new detail does not end the wait. With `keep_up`, a reader that is more than a
    batch behind waits for the job's end or the deadline, and then gets only the last lines. With `bars`,
    the progress bars that the reader shows, a change in those ends the wait as well.
    """
    deadline = time.monotonic() + wait
    while True:
        # The record first: if it is final, then the log is complete.
        job = supervisor_client.current_job(state, supervisor_client.status(state))
        if job is None or job["launch"] != logs.root.name:
            job = logs.result.salvage()
        is_due = not is_active(job) or time.monotonic() > deadline
        skipped, start = _skip(logs, cursor) if cursor and keep_up else (0, cursor)
        if is_due or not skipped:
            text, after = read(logs, start) if start else ("", [0, 0])
            text = text.partition("\n")[2] if skipped else text
            news = job and job["detail"] != seen and job["state"] not in quiet_in
            drawn = _bars(logs) if bars is not None and is_active(job) else {}
            if text or news or is_due or drawn != (bars or {}):
                more = bool(text and read(logs, after)[0])
                return Tail(job=job, text=text, cursor=after, more=more, bars=drawn, skipped_bytes=skipped)
        time.sleep(0.1 if cursor and not skipped else 0.5)


def turn(state: StateDir, launch: str, *, seen: str | None, wait: float) -> Turn:
    """Wait for a queued launch to leave the queue, or to wait for something other than `seen`."""
    deadline = time.monotonic() + wait
    while queue_entries.place(state, launch).path.exists():
        status = supervisor_client.status(state)
        standing = status.get("queue", {}).get(launch) if status else None
        detail = standing["detail"] if standing else seen or ""
        if detail != (seen or "") or time.monotonic() > deadline:
            return Turn(detail=detail)
        time.sleep(0.5)
    return Turn(detail=None)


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


def _bars(logs: LaunchDir) -> dict[str, str]:
    with suppress(FileNotFoundError, Invalid):
        return parse(dict[str, str], logs.bars.read_bytes())
    return {}


def _skip(logs: LaunchDir, cursor: list[int]) -> tuple[int, list[int]]:
    """How many bytes to pass over, and where to read on."""
    sizes = {}
    for segment in (segment for segment in logs.segments() if segment >= cursor[0]):
        with suppress(FileNotFoundError):
            sizes[segment] = logs.segment(segment).stat().st_size
    behind = sum(sizes.values()) - (cursor[1] if cursor[0] in sizes else 0)
    if behind <= BATCH_BYTES:
        return 0, cursor
    last = max(sizes)
    shown = min(sizes[last], SHOWN_AFTER_SKIP_BYTES)
    return behind - shown, [last, sizes[last] - shown]
