"""Talks to the node's supervisor through the socket in the control folder."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable

from ..contract.jobs import JobRecord, is_active
from ..contract.messages import STATUS, A, Call, Q, Status, StatusRequest
from ..contract.state import StateDir


def ask(state: StateDir, call: Call[Q, A], request: Q, *, timeout: float = 30) -> A | None:
    """Return None if no supervisor answers. One that refuses is an error, as it may well be running a job."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
            connection.settimeout(timeout)
            connection.connect(str(state.socket))
            connection.sendall(call.encode(request))
            return call.read_answer(replies)
    except OSError:
        return None


def status(state: StateDir, *, reconcile: bool = False) -> Status | None:
    return ask(state, STATUS, StatusRequest(reconcile=reconcile))


def wait_for(state: StateDir, condition: Callable[[Status], object], *, seconds: float) -> Status | None:
    """Return the first status that meets the condition, or None at the deadline."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        answer = status(state)
        if answer is not None and condition(answer):
            return answer
        time.sleep(0.1)
    return None


def current_job(state: StateDir, answer: Status | None) -> JobRecord | None:
    job = answer["job"] if answer else state.job.salvage()
    if answer is None and job is not None and is_active(job):
        job.update({"state": "unknown", "detail": "the node is not running"})
    return job
