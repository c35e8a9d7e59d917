"""What the leader and the followers agree on, and how a verdict becomes a node's record and back."""

from __future__ import annotations

from itertools import accumulate
from typing import cast

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    FINAL_STATES,
    JobRecord,
    Order,
    Progress,
    Restart,
    ownership_of,
    term_of,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Verdict

# The grace of workers that are stopped for a restart, or whose node has lost its leader.
SHORT_GRACE_SECONDS = 5
IDLE_PHASES = ("ready", "finished", "unfit")
ADVICE = "Check the host and its network."
NODE_RESTARTED = "the node was restarted while the job ran"
KEPT_RESTARTS = 100
KEPT_MEMBERS = 5000  # In all restarts together, so that a verdict fits in one message.


def version_of(progress: Progress | None) -> tuple[int, int]:
    return term_of(progress), progress.get("revision", 0) if progress else 0


def verdict_of(record: JobRecord) -> Verdict:
    """What a supervisor starts from. If the record names an attempt, that attempt's workers here are gone."""
    is_final = record["state"] in FINAL_STATES
    verdict: Verdict = {
        **_progress_in(record),
        "grace": SHORT_GRACE_SECONDS if record["attempt"] else None,
        "ending": is_final or "outcome" in record,
    }
    if not is_final:
        verdict.pop("reason", None)
    return verdict


def updated(record: JobRecord, verdict: Verdict) -> JobRecord:
    own = {key: value for key, value in record.items() if key not in Progress.__annotations__}
    record = cast(JobRecord, {**own, **_progress_in(verdict)})
    if record["state"] != "running":
        record.pop("stall", None)
    if "office" in record:
        record["leader"] = record["office"]["leader"]
    return record


def _progress_in(source: Progress) -> Progress:
    return cast(Progress, {key: value for key, value in source.items() if key in Progress.__annotations__})


def first_record(order: Order, *, time_of_day: float) -> JobRecord:
    launch = order["launch"]
    record = JobRecord(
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
    return cast(JobRecord, {**record, **ownership_of(launch)})


def bounded(restarts: list[Restart]) -> list[Restart]:
    """The latest restarts. In a large fleet, the older ones give up their lists of members."""
    restarts = restarts[-KEPT_RESTARTS:]
    totals = list(accumulate(len(restart["members"]) for restart in reversed(restarts)))[::-1]
    return [
        each if total <= KEPT_MEMBERS else {**each, "members": []} for each, total in zip(restarts, totals)
    ]
