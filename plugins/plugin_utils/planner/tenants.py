"""Which jobs hold the hosts, and which wait for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ...module_utils.contract.allocation import ResourceRequest
from ...module_utils.contract.errors import WiretrainError, listed
from ...module_utils.contract.jobs import JobRecord, describe_job, each_launch, is_active
from ...module_utils.contract.messages import Standing
from ...module_utils.contract.published import QueuedJob
from ...module_utils.contract.queue_entries import Waiting
from ...module_utils.contract.survey import Survey
from . import wording
from .problems import grouped


def best_record(records: Mapping[str, JobRecord | None]) -> JobRecord | None:
    """The launch that is running, or else the newest."""
    return max(each_launch(records.items()), key=lambda job: (is_active(job), job["number"]), default=None)


def holders(surveys: Mapping[str, Survey]) -> dict[str, JobRecord]:
    return {name: job for name, survey in surveys.items() if (job := survey["job"]) and is_active(job)}


def running(surveys: Mapping[str, Survey]) -> list[JobRecord]:
    """Oldest first."""
    jobs = filter(is_active, each_launch((name, survey["job"]) for name, survey in surveys.items()))
    return sorted(jobs, key=lambda job: (job["number"], job["launch"]))


def waiting(surveys: Mapping[str, Survey]) -> list[Waiting]:
    """In order. A host's entry is stale if the launch's scheduler is up and no longer has it."""
    begun = {job["launch"] for survey in surveys.values() if (job := survey["job"])}
    up = {name for name, survey in surveys.items() if survey["supervisor"]}
    found = {
        each["launch"]: each
        for name, survey in surveys.items()
        for each in survey["queue"]
        if (each["scheduler"] == name or each["scheduler"] not in up) and each["launch"] not in begun
    }
    return sorted(found.values(), key=lambda each: (each["number"], each["launch"]))


def queue(surveys: Mapping[str, Survey]) -> list[QueuedJob]:
    return [
        QueuedJob(
            name=each["name"],
            launch=each["launch"],
            hosts=each["hosts"],
            count=each["count"],
            started_by=each["started_by"],
            folder=each.get("folder"),
            command=each.get("summary"),
            queued=each["queued_at"],
            detail=_standing(each, surveys)["detail"],
        )
        for each in waiting(surveys)
    ]


def obstacles(surveys: Mapping[str, Survey], own: JobRecord | None) -> dict[str, str]:
    """For each host that is taken by another launch than `own`, what that is."""
    found: dict[str, str] = {}
    for each in reversed(waiting(surveys)):
        if _standing(each, surveys)["blocks"]:
            found |= dict.fromkeys(each["hosts"], f"{describe_job(each)} is queued")
    for host, holder in holders(surveys).items():
        found.pop(host, None)
        if own is None or holder["launch"] != own["launch"]:
            found[host] = f"{describe_job(holder)} is running"
    return found


def describe_obstacles(found: Mapping[str, str], hosts: Iterable[str]) -> str:
    causes = grouped({host: found.get(host) for host in hosts})
    return "; ".join(f"{cause} on {listed(names)}" for cause, names in causes.items())


def require_one(names: Iterable[str]) -> None:
    if len(distinct := list(dict.fromkeys(names))) > 1:
        raise WiretrainError(
            f"There are several jobs: {listed(distinct)}. Say which, with {wording.option('job_name=NAME')}."
        )


def require_whole(queued: Waiting, resources: ResourceRequest, surveys: Mapping[str, Survey]) -> None:
    """Refuse to attach to a queued job that asks for other hosts, or that some of its hosts never got."""
    hosts = [host for host in queued["hosts"] if host in surveys]
    lacking = [h for h in hosts if all(each["launch"] != queued["launch"] for each in surveys[h]["queue"])]
    differs = queued["count"] != resources["count"] or not (resources["count"] or hosts == resources["hosts"])
    if lacking or differs:
        trouble = "for other hosts" if differs else f"but has not reached {listed(lacking)}"
        raise WiretrainError(
            f"The job '{queued['name']}' is queued as launch {queued['launch']}, {trouble}. "
            f"Take it out with {wording.verb('stop')} and {wording.launch(queued['launch'])}, and run again."
        )


def _standing(each: Waiting, surveys: Mapping[str, Survey]) -> Standing:
    status = surveys[each["scheduler"]]["supervisor"] if each["scheduler"] in surveys else None
    if status is None:
        return Standing(
            detail=f"waiting for {each['scheduler']}, which schedules it and is down", blocks=False
        )
    return status.get("queue", {}).get(each["launch"], Standing(detail="just queued", blocks=True))
