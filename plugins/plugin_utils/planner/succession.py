"""What a run does about the launches that are already there: attach, join, replace, queue or refuse."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Literal

from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.jobs import JobRecord, Launch, describe_job, is_active
from ...module_utils.contract.survey import Survey
from . import tenants, wording
from .launch import TERMS, last_of_name
from .settings import Settings

# The fields that a running launch cannot change. The variable that sets each is job_FIELD.
FIXED = (
    *("rendezvous", "rdzv_endpoint", "rdzv_conf", "min_nodes", "max_restarts", "recovery_timeout"),
    *("checkpoint_dir", "resume_args", "timeout", "join_timeout", "peer_timeout", "stop_grace"),
    *("log_limit", "notify", "stall_timeout"),
)

Action = Literal["launch", "queue", "join", "attach", "nothing"]


def decide(
    launch: Launch, settings: Settings, surveys: Mapping[str, Survey], wanted: Collection[str] = ()
) -> tuple[Action, JobRecord | None]:
    """Return what to do, and the earlier launch that this rests on.

    `wanted` are the hosts that the run asks for, those that do not answer included.
    """
    current = next((job for job in reversed(tenants.running(surveys)) if job["name"] == launch["name"]), None)
    is_orphaned = current and _is_orphaned(launch, current, settings, wanted)
    if current and current["identity"] == launch["identity"] and not is_orphaned:
        changed = unapplied(launch, current, surveys, settings)
        if not (changed and settings.job_replace):
            nodes = joinable(launch, current, surveys, settings)["nodes"]
            jobs = {
                name: s["job"] for name, s in surveys.items() if name in nodes or name == current["leader"]
            }
            action = _rejoin(launch, current, jobs)
            if action == "join" and "job_procs" in changed:
                raise WiretrainError(
                    f"hosts can join the running job '{current['name']}' only if the others keep their "
                    f"job_procs. Restore those, or {wording.give('job_replace=true')}."
                )
            if action != "launch":
                return action, current
    elif current and not (settings.job_replace or settings.job_queue or is_orphaned):
        raise WiretrainError(
            f"{describe_job(current)} is running, and this one differs from it. Wait for it, stop it, give "
            f"this one another job_name, or {wording.give('job_queue=true', 'job_replace=true')}."
        )
    last = last_of_name(surveys)
    done = last and last["identity"] == launch["identity"] and last["state"] in ("succeeded", "stopped")
    # A controller may have died between stopping a job and starting its successor.
    done = done and last and last.get("reason") != "replaced" and not settings.job_rerun
    displaces = settings.job_replace and tenants.holders(surveys).keys() & launch["nodes"].keys()
    if done and not (current or displaces):
        return "nothing", last
    if settings.job_queue:
        return "queue", current or last
    taken = tenants.describe_obstacles(tenants.obstacles(surveys, launch["name"]), launch["nodes"])
    if taken and not settings.job_replace:
        raise WiretrainError(
            f"{taken}, and this one differs from it. Wait for it, stop it, choose other job_hosts, or "
            f"{wording.give('job_queue=true', 'job_replace=true')}."
        )
    return "launch", current or last


def displaced(launch: Launch, surveys: Mapping[str, Survey]) -> dict[str, str]:
    """For each host, the launch that must end there first. A job that loses one host is stopped on all."""
    holders = tenants.holders(surveys)
    ending = {
        job["launch"]
        for host, job in holders.items()
        if (host in launch["nodes"] or job["name"] == launch["name"]) and job["launch"] != launch["id"]
    }
    return {host: job["launch"] for host, job in holders.items() if job["launch"] in ending}


def joinable(launch: Launch, current: JobRecord, surveys: Mapping[str, Survey], settings: Settings) -> Launch:
    """The launch without the hosts that the running one must not spread to."""
    taken = tenants.obstacles(surveys, launch["name"])
    is_whole = isinstance(settings.job_hosts, int) and settings.job_queue
    nodes = {
        name: node
        for name, node in launch["nodes"].items()
        if name not in taken and (name in current["hosts"] or not is_whole)
    }
    return launch | {"nodes": nodes}


def _is_orphaned(launch: Launch, current: JobRecord, settings: Settings, wanted: Collection[str]) -> bool:
    """Whether the running launch waits for hosts that this run leaves out, so that a new one replaces it."""
    if current.get("reason") == "short_of_hosts":
        return isinstance(settings.job_hosts, str) and set(wanted) < set(current["hosts"])
    if "office" in current and not settings.job_hosts:  # A leader that has taken over may just be away.
        return False
    return current.get("reason") == "leaderless" and current["leader"] not in launch["nodes"]


def unapplied(
    launch: Launch, current: JobRecord, surveys: Mapping[str, Survey], settings: Settings
) -> list[str]:
    """The variables in which this launch differs from the running one, though it is the same job."""
    changed: dict[str, None] = {}
    for name, survey in surveys.items():
        if (running := survey["holding"]["launch"]) and running["id"] == current["launch"]:
            changed |= {f"job_{key}": None for key in FIXED if running.get(key) != launch.get(key)}
            before, after = running["nodes"].get(name), launch["nodes"].get(name)
            if before and after and before["procs"] != after["procs"]:
                changed["job_procs"] = None
    wanted, hosts = settings.job_hosts, set(current["hosts"])
    if isinstance(wanted, int):
        differs = len(hosts) > wanted or (len(hosts) < wanted and not launch["min_nodes"])
    else:
        differs = (
            not hosts <= launch["nodes"].keys() if launch["min_nodes"] else hosts != launch["nodes"].keys()
        )
    return [*changed, *["job_hosts"] * bool(wanted and differs)]


def continued(launch: Launch, current: JobRecord) -> Launch:
    """The running launch, with the nodes that the inventory now has."""
    nodes = {
        name: node
        for name, node in launch["nodes"].items()
        if launch["min_nodes"] or name in current["hosts"]
    }
    return launch | {
        "id": current["launch"],
        "number": current["number"],
        "leader": current["leader"],
        "nodes": nodes,
        "started_by": current["started_by"],
        "commit": current["commit"],
    }


def _rejoin(launch: Launch, current: JobRecord, jobs: Mapping[str, JobRecord | None]) -> Action:
    """Hosts lack a running launch if they are new or reinstalled, or if a controller died handing it out."""
    holders = {
        name for name, job in jobs.items() if job and job["launch"] == current["launch"] and is_active(job)
    }
    wanted = set(jobs) if launch["min_nodes"] else jobs.keys() & current["hosts"]
    if current["leader"] not in jobs.keys() & launch["nodes"].keys() or wanted <= holders.intersection(
        current["hosts"]
    ):
        return "attach"
    can_take_in = launch["min_nodes"] or launch["max_restarts"] or not current["attempt"]
    if not can_take_in or current["leader"] not in holders:
        return "launch"
    if launch["terms"] != current["terms"]:
        raise WiretrainError(
            f"hosts can join the running job '{current['name']}' only with the {', '.join(TERMS)} "
            f"that it was launched with. Use those, or stop it and {wording.give('job_rerun=true')}."
        )
    return "join"
