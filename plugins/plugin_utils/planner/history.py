"""All the launches that the hosts remember."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.jobs import FINAL_STATES, JobRecord
from ...module_utils.contract.published import History, PastJob, QueuedJob
from ...module_utils.contract.survey import Survey
from . import wording
from .tenants import each_launch


def launches(surveys: Mapping[str, Survey]) -> list[JobRecord]:
    """Oldest first."""
    records: dict[tuple[str, str], JobRecord] = {}
    for host, survey in surveys.items():
        for job in survey["history"]:
            # A launch that never ended is no longer running, unless it is the host's current job.
            records[host, job["launch"]] = (
                job if job["state"] in FINAL_STATES else {**job, "state": "unknown"}
            )
        if current := survey["job"]:
            records[host, current["launch"]] = current
    best = each_launch((host, job) for (host, _), job in records.items())
    return sorted(best, key=lambda job: (job["number"], job["started_at"]))


def document(jobs: list[JobRecord], queue: Sequence[QueuedJob] = ()) -> History:
    begun = [
        PastJob(
            name=job["name"],
            launch=job["launch"],
            state=job["state"],
            hosts=job["hosts"],
            started=job["started_at"],
            ended=job["ended_at"],
        )
        for job in jobs
    ]
    queued = [
        PastJob(
            name=job["name"],
            launch=job["launch"],
            state="queued",
            hosts=job["hosts"],
            started=job["queued"],
            ended=None,
        )
        for job in queue
    ]
    return {"jobs": begun + queued}


def is_called(launch_id: str, wanted: str) -> bool:
    """By its id, or by the number with which that begins."""
    return wanted == launch_id or wanted.lstrip("0") == launch_id.partition("-")[0].lstrip("0")


def find(jobs: list[JobRecord], wanted: str) -> JobRecord:
    found = [job for job in jobs if is_called(job["launch"], wanted)]
    if not found:
        raise WiretrainError(f"There is no launch {wanted}. Run {wording.verb('jobs')} to list them.")
    if len(found) > 1:
        raise WiretrainError(
            f"Launch {wanted} may be {' or '.join(job['launch'] for job in found)}. Name one."
        )
    return found[0]
