"""Talks to the node's supervisor through the socket in the control folder."""

from __future__ import annotations

import json
import socket
import time
from collections.abc import Callable
from typing import Any

from .formats import PROTOCOL, JobRecord, is_active
from .state import StateDir, read_document

Status = dict[str, Any]


def ask(state: StateDir, op: str = "status", *, timeout: float = 30, **request: Any) -> Status | None:
    """Return None if no supervisor answers."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
            connection.settimeout(timeout)
            connection.connect(str(state.socket))
            connection.sendall(json.dumps({"version": PROTOCOL, "op": op, **request}).encode() + b"\n")
            reply: Status = json.loads(replies.readline())
    except (OSError, ValueError):
        return None
    return None if "refused" in reply else reply


def wait_for(state: StateDir, condition: Callable[[Status], object], *, seconds: float) -> Status | None:
    """Return the first status that meets the condition, or None at the deadline."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        status = ask(state)
        if status is not None and condition(status):
            return status
        time.sleep(0.1)
    return None


def current_job(state: StateDir, status: Status | None) -> JobRecord | None:
    job: JobRecord | None = status["job"] if status else read_document(state.job)
    if status is None and job is not None and is_active(job):
        job.update({"state": "unknown", "detail": "the node is not running"})
    return job
