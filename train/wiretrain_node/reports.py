"""What a node tells its leader, and what it hears back."""

from __future__ import annotations

from typing import TypedDict

from .formats import FINAL_STATES, Failure, JobRecord, Participant, Restart

# The grace of workers that are stopped for a restart, or whose node has lost its leader.
SHORT_GRACE_SECONDS = 5
IDLE_PHASES = ("ready", "finished", "unfit")


class Suspect(TypedDict):
    """A failure that may be the first. Lower `doubt` wins, then the earlier time."""

    failure: Failure
    doubt: int
    at: float


class Report(TypedDict):
    host: str
    launch: str
    attempt: int  # The last one that this node has begun.
    phase: str  # preparing, then ready or unfit; in an attempt restoring, joining, running, stopping
    at_store: bool
    stop: str | None  # Why this node was told to stop.
    suspect: Suspect | None
    unreached: list[str]  # Peers to which no path leads.
    cut: list[str]  # Those to which none has led for job_peer_timeout.
    clock: float  # The node's own, which `suspect` also uses.


class Verdict(TypedDict):
    state: str
    attempt: int  # 0 until the nodes are ready.
    nodes: dict[str, Participant]  # Of that attempt.
    grace: int | None  # Once this is set, nodes stop their workers.
    ending: bool  # No attempt follows.
    detail: str
    failure: Failure | None
    restarts: list[Restart]
    restarts_left: int


def verdict_of(record: JobRecord) -> Verdict:
    """Where a supervisor takes up a launch. An attempt that its record names is over."""
    return Verdict(
        state=record["state"],
        attempt=record["attempt"],
        nodes=record["nodes"],
        grace=SHORT_GRACE_SECONDS if record["attempt"] else None,
        ending=record["state"] in FINAL_STATES,
        detail=record["detail"],
        failure=record["failure"],
        restarts=record["restarts"],
        restarts_left=record["restarts_left"],
    )


def blame(host: str, message: str) -> Failure:
    return Failure(host=host, rank=None, message=message, output="")


def describe(failure: Failure) -> str:
    return f"{failure['host']}: {failure['message']}"
