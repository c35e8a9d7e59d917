"""All the launches that the hosts remember."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...module_utils.contract.errors import WiretrainError, listed
from ...module_utils.contract.jobs import FINAL_STATES, JobRecord, each_launch, run_of
from ...module_utils.contract.published import History, PastJob, QueuedJob
from ...module_utils.contract.runs import JobRun, merged
from ...module_utils.contract.survey import Survey
from . import wording
from .problems import Problems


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


def runs(surveys: Mapping[str, Survey], name: str | None = None) -> list[JobRun]:
    """Oldest first. The parts on mesh members that the inventory does not list count too."""
    others = (item for survey in surveys.values() for item in (survey["elsewhere"] or {}).items())
    held = {host: each for host, each in others if each} | {host: s["runs"] for host, s in surveys.items()}
    return merged(held, name)


def remarks(records: Mapping[str, JobRecord | None], *, warnings: bool = True) -> list[str]:
    """What the hosts have noted of one launch, each with its hosts unless all have."""
    found = Problems()
    for host, job in records.items():
        for note in job.get("notes", []) if job else ():
            found.add(host, note)
        if warnings and job and job["warning"]:
            found.add(host, f"Warning: {job['warning']}")
    return [
        note if len(hosts) == len(records) else f"{listed(hosts)}: {note}" for hosts, note in found.items()
    ]


def remarks_by_launch(surveys: Mapping[str, Survey]) -> dict[str, list[str]]:
    records: dict[str, dict[str, JobRecord | None]] = {}
    for host, survey in surveys.items():
        for job in filter(None, [*survey["history"], survey["last_of_name"], survey["job"]]):
            records.setdefault(job["launch"], {})[host] = job
    return {launch: remarks(each) for launch, each in records.items()}


def document(
    jobs: list[JobRecord],
    queue: Sequence[QueuedJob] = (),
    remarks: Mapping[str, list[str]] = {},
    folder: str = "",
) -> History:
    begun = [
        PastJob(
            name=job["name"],
            launch=job["launch"],
            state=job["state"],
            hosts=job["hosts"],
            started=job["started_at"],
            ended=job["ended_at"],
            run=run_of(job),
            started_by=job["started_by"],
            is_own=job.get("folder") == folder,
            command=job.get("summary"),
            remarks=remarks.get(job["launch"], []),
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
            run=None,
            started_by=job["started_by"],
            is_own=job["folder"] == folder,
            command=job["command"],
            remarks=[],
        )
        for job in queue
    ]
    return {"jobs": begun + queued}


def owner(job: JobRecord, folder: str) -> str:
    return "this folder" if job.get("folder") == folder else job["started_by"]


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
