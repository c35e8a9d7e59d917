"""Tells the supervisor, and the job's log, what happens inside the user's Python."""

import json
import os
import sys
from contextlib import suppress
from typing import NoReturn

OTHER_WAY = "Leave it out, or choose another job_compression."


def tell(**event: object) -> None:
    """Never blocks or fails, as this process may outlive the launch."""
    with suppress(OSError, KeyError):
        flags = os.O_WRONLY | os.O_NONBLOCK | os.O_APPEND
        with open(os.open(os.environ["WIRETRAIN_EVENTS_PIPE"], flags), "w") as pipe:
            pipe.write(json.dumps(event) + "\n")


def say(sentence: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        sys.stderr.write(f"wiretrain: {sentence}\n")


def refuse(problem: str) -> NoReturn:
    """End the job, as a restart would meet the same problem."""
    fail(problem, reason="refused")


def fail(problem: str, *, reason: str = "worker_failed") -> NoReturn:
    """End the attempt, also if the script catches the error."""
    tell(problem=problem, reason=reason)
    raise RuntimeError(problem)
