"""All the launches that the hosts remember."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.jobs import FINAL_STATES, JobRecord
from ...module_utils.contract.published import History
from ...module_utils.contract.survey import Survey
from .launch import best_record


def launches(surveys: Mapping[str, Survey]) -> list[JobRecord]:
    """Oldest first, each as the host that knows best has it."""
    records: defaultdict[str, dict[str, JobRecord | None]] = defaultdict(dict)
    for host, survey in surveys.items():
        for job in survey["history"]:
            # One that never ended is no longer running, unless it is the host's current job.
            state = job["state"] if job["state"] in FINAL_STATES else "unknown"
            records[job["launch"]][host] = {**job, "state": state}
        if current := survey["job"]:
            records[current["launch"]][host] = current
    best = filter(None, map(best_record, records.values()))
    return sorted(best, key=lambda job: (job["number"], job["started_at"]))


def document(jobs: list[JobRecord]) -> History:
    return {
        "jobs": [
            {
                "name": job["name"],
                "launch": job["launch"],
                "state": job["state"],
                "hosts": job["hosts"],
                "started": job["started_at"],
                "ended": job["ended_at"],
            }
            for job in jobs
        ]
    }


def find(jobs: list[JobRecord], wanted: str) -> JobRecord:
    """By its number or its id."""
    found = [job for job in jobs if wanted == job["launch"] or wanted.lstrip("0") == str(job["number"])]
    if not found:
        raise WiretrainError(f"There is no launch {wanted}. Run jobs.yml to list them.")
    if len(found) > 1:
        raise WiretrainError(
            f"Launch {wanted} may be {' or '.join(job['launch'] for job in found)}. Name one."
        )
    return found[0]
