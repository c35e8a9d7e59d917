"""What a run does about the launches that are already there: attach, join, replace, queue or refuse."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Literal

from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.jobs import JobRecord, Launch, describe_job, is_active, run_of
from ...module_utils.contract.survey import Survey
from . import resuming, tenants, wording
from .launch import TERMS
from .settings import Settings

# The fields that a running launch cannot change. The variable that sets each is job_FIELD.
FIXED = (
    *("rendezvous", "rdzv_endpoint", "rdzv_conf", "min_nodes", "max_restarts", "recovery_timeout"),
    *("checkpoint_dir", "resume_args", "timeout", "join_timeout", "peer_timeout", "stop_grace"),
    *("log_limit", "notify", "stall_timeout"),
)

Action = Literal["launch", "queue", "join", "attach", "nothing"]


def predecessor(
    launch: Launch, settings: Settings, surveys: Mapping[str, Survey], wanted: Collection[str] = ()
) -> JobRecord | None:
    """The running launch that this one attaches to or takes the place of. A name alone does not make one."""
    namesakes = [job for job in reversed(tenants.running(surveys)) if job["name"] == launch["name"]]
    run = resuming.continued(launch, surveys)
    own = (job for job in namesakes if job.get("folder") in (None, launch["folder"]))
    candidates = chain(
        (job for job in namesakes if job["identity"] == launch["identity"]),
        (job for job in namesakes if run and run_of(job) == run.id),
        (job for job in own if settings.job_replace or _is_orphaned(launch, job, settings, wanted)),
    )
    return next(candidates, None)


def decide(
    launch: Launch, settings: Settings, surveys: Mapping[str, Survey], wanted: Collection[str] = ()
) -> tuple[Action, JobRecord | None]:
    """Return what to do, and the launch that this rests on: a running one, or else one that has ended.

    `wanted` are the hosts that the run asks for, those that do not answer included.
    """
    current = predecessor(launch, settings, surveys, wanted)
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
            f"{describe_job(current)} is running, and this one differs from it. Wait for it, stop it, "
            f"or {wording.give('job_queue=true', 'job_replace=true')}."
        )
    last = run.job if (run := resuming.continued(launch, surveys)) else None
    done = last and last["identity"] == launch["identity"] and last["state"] in ("succeeded", "stopped")
    # A controller may have died between stopping a job and starting its successor.
    done = done and last and last.get("reason") != "replaced" and not settings.job_rerun
    displaces = settings.job_replace and tenants.holders(surveys).keys() & launch["nodes"].keys()
    if done and not (current or displaces):
        return "nothing", last
    if settings.job_queue:
        return "queue", current
    taken = tenants.describe_obstacles(tenants.obstacles(surveys, current), launch["nodes"])
    if taken and not settings.job_replace:
        raise WiretrainError(
            f"{taken}, and this one differs from it. Wait for it, stop it, choose other job_hosts, or "
            f"{wording.give('job_queue=true', 'job_replace=true')}."
        )
    resuming.require_no_doubt(launch, surveys, displaced=set(displaced(launch, surveys, current).values()))
    return "launch", current


def displaced(launch: Launch, surveys: Mapping[str, Survey], current: JobRecord | None) -> dict[str, str]:
    """For each host, the launch that must end there first. A job that loses one host is stopped on all."""
    holders = tenants.holders(surveys)
    ending = {job["launch"] for host, job in holders.items() if host in launch["nodes"]}
    ending = ending.union([current["launch"]] if current else []) - {launch["id"]}
    return {host: job["launch"] for host, job in holders.items() if job["launch"] in ending}


def joinable(launch: Launch, current: JobRecord, surveys: Mapping[str, Survey], settings: Settings) -> Launch:
    """The launch without the hosts that the running one must not spread to."""
    taken = tenants.obstacles(surveys, current)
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
        if running := stored_launch(current, [survey]):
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
    stored = stored_launch(current, surveys.values())
    if launch["resume"] == "never" and (
        settings.job_replace or not stored or stored.get("resume") != "never"
    ):
        changed["job_resume"] = None
    return [*changed, *["job_hosts"] * bool(wanted and differs)]


def joined(launch: Launch, current: JobRecord, surveys: Mapping[str, Survey]) -> Launch:
    """The running launch, with the nodes that the inventory now has."""
    nodes = {
        name: node
        for name, node in launch["nodes"].items()
        if launch["min_nodes"] or name in current["hosts"]
    }
    return (stored_launch(current, surveys.values()) or launch) | {
        "run": run_of(current),
        "id": current["launch"],
        "number": current["number"],
        "leader": current["leader"],
        "nodes": nodes,
        "started_by": current["started_by"],
        "commit": current["commit"],
    }


def stored_launch(job: JobRecord, surveys: Iterable[Survey]) -> Launch | None:
    launches = (each["launch"] for survey in surveys for each in survey["runs"] if each["launch"])
    return next((launch for launch in launches if launch["id"] == job["launch"]), None)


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
