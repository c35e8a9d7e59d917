"""What the leader and the followers agree on, and how a verdict becomes a node's record and back."""

from __future__ import annotations

from itertools import accumulate

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    FINAL_STATES,
    Failure,
    Islands,
    JobRecord,
    Order,
    Restart,
    Sickness,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Verdict

# The grace of workers that are stopped for a restart, or whose node has lost its leader.
SHORT_GRACE_SECONDS = 5
IDLE_PHASES = ("ready", "finished", "unfit")
ADVICE = "Check the host and its network."
LOST_LEADER = "lost the leader"  # How a follower's message begins when its lease has run out.
NODE_RESTARTED = "the node was restarted while the job ran"
KEPT_MEMBERS = 5000  # In all restarts together, so that a verdict fits in one message.


def verdict_of(record: JobRecord) -> Verdict:
    """What a supervisor starts from. If the record names an attempt, that attempt's workers here are gone."""
    verdict = Verdict(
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
    set_sickness(verdict, None, record.get("left_out", {}))
    _copy_islands(verdict, record)
    return verdict


def set_sickness(target: Sickness, stall: Failure | None, left_out: dict[str, str]) -> None:
    """A healthy job has neither key."""
    target.pop("stall", None)
    target.pop("left_out", None)
    if stall:
        target["stall"] = stall
    if left_out:
        target["left_out"] = dict(left_out)


def updated(record: JobRecord, verdict: Verdict) -> JobRecord:
    record = {
        **record,
        "state": verdict["state"],
        "attempt": verdict["attempt"],
        "nodes": verdict["nodes"],
        "detail": verdict["detail"],
        "failure": verdict["failure"],
        "restarts": verdict["restarts"],
        "restarts_left": verdict["restarts_left"],
    }
    stall = verdict.get("stall") if verdict["state"] == "running" else None
    set_sickness(record, stall, verdict.get("left_out", {}))
    _copy_islands(record, verdict)
    if "office" in verdict:
        record["leader"] = verdict["office"]["leader"]
    return record


def _copy_islands(target: Islands, source: Islands) -> None:
    if "office" in source:
        target["office"] = source["office"]
    if "present" in source:
        target["present"] = source["present"]
    if "lives" in source:
        target["lives"] = source["lives"]
    if "islands" in source:
        target["islands"] = source["islands"]
    if "result" in source:
        target["result"] = source["result"]


def first_record(order: Order, *, time_of_day: float) -> JobRecord:
    launch = order["launch"]
    return JobRecord(
        name=launch["name"],
        launch=launch["id"],
        number=launch["number"],
        identity=launch["identity"],
        terms=launch["terms"],
        issued=order["issued"],
        hosts=list(launch["nodes"]),
        leader=launch["leader"],
        state="starting",
        attempt=0,
        nodes={},
        detail="waiting for the leader",
        warning=None,
        failure=None,
        restarts=[],
        restarts_left=launch["max_restarts"],
        started_by=launch["started_by"],
        commit=launch["commit"],
        started_at=time_of_day,
        ended_at=None,
    )


def bounded(restarts: list[Restart]) -> list[Restart]:
    """The older restarts of a large fleet give up their lists of members."""
    totals = list(accumulate(len(restart["members"]) for restart in reversed(restarts)))[::-1]
    return [
        each if total <= KEPT_MEMBERS else {**each, "members": []} for each, total in zip(restarts, totals)
    ]
