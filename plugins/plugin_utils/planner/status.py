"""The documents that `plan` and `status` publish."""

from __future__ import annotations

from collections.abc import Mapping

from ...module_utils.contract.activity import Activity, waiting_share
from ...module_utils.contract.gpus import GpuHealth
from ...module_utils.contract.jobs import JobRecord
from ...module_utils.contract.published import (
    FleetPlan,
    FleetStatus,
    JobPace,
    NodeStatus,
    UnknownJob,
    WorkerStatus,
)
from ...module_utils.contract.survey import Survey
from . import history, pace, tenants, wording
from .fleet import Fleet, Host
from .members import plan_table, tables_of
from .nodes import chosen_gpus
from .problems import Problems
from .tenants import best_record


def fresh_plan(fleet: Fleet) -> FleetPlan:
    members = plan_table(fleet, {}, changing=fleet.hosts, problems=Problems())["members"]
    return {
        "nodes": [
            {
                "host": name,
                "address": member["address"],
                "node_rank": fleet.node_ranks.get(name),
                "endpoint": member["endpoint"],
            }
            for name, member in members.items()
        ]
    }


def damage(survey: Survey) -> list[str]:
    return [
        f"{message} It counts as missing, and {wording.verb('site')} writes it anew."
        for message in survey["damage"]
    ]


def fleet_status(
    fleet: Fleet,
    surveys: Mapping[str, Survey],
    failures: Mapping[str, str] = {},
    *,
    job_name: str | None = None,
) -> FleetStatus:
    """`failures` says why a host that SSH reaches has given no survey."""
    tables = tables_of(surveys).values()
    members = max(tables, key=lambda table: table["revision"])["members"] if tables else {}
    nodes: list[NodeStatus] = []
    holders, active = tenants.holders(surveys), activities(surveys)
    for name, host in fleet.hosts.items():
        survey, member = surveys.get(name), members.get(name)
        status = survey["supervisor"] if survey else None
        health = _health(host, survey) if survey else []
        troubles = [*damage(survey), *_gpu_troubles(survey, health)] if survey else []
        nodes.append(
            {
                "host": name,
                "reachable": survey is not None or name in failures,
                "address": member["address"] if member else None,
                "node_rank": fleet.node_ranks.get(name),
                "public_key": survey["public_key"] if survey else member["public_key"] if member else None,
                "running": status is not None,
                "wireguard": status["tunnel"]["implementation"] if status else None,
                "gpus": [gpu["name"] for gpu in chosen_gpus(host, survey)] if survey else [],
                "peers": status["tunnel"]["peers"] if status else {},
                "problems": [failures[name]] if name in failures else troubles,
                "job": holders[name]["name"] if name in holders else None,
                "workers": _workers(active[name]) if name in active else [],
                "gpu_health": health,
            }
        )
    unknown = None if surveys else UnknownJob(name=None, state="unknown", launch=None, attempt=None)
    job = best_record({name: _job(survey, job_name) for name, survey in surveys.items()})
    jobs = [each for each in tenants.running(surveys) if job_name in (None, each["name"])]
    shown = {each["launch"] for each in filter(None, [job, *jobs])}
    return {
        "mesh": fleet.settings.mesh_name,
        "job": job or unknown,
        "nodes": nodes,
        "jobs": jobs,
        "queue": [each for each in tenants.queue(surveys) if job_name in (None, each["name"])],
        "paces": list(filter(None, (_pace(each, activities(surveys, each)) for each in jobs))),
        "remarks": {key: each for key, each in history.remarks_by_launch(surveys).items() if key in shown},
    }


def activities(surveys: Mapping[str, Survey], job: JobRecord | None = None) -> dict[str, Activity]:
    return {
        name: status["activity"]
        for name, survey in surveys.items()
        if (status := survey["supervisor"])
        and "activity" in status
        and (job is None or (status["job"] and status["job"]["launch"] == job["launch"]))
    }


def _workers(activity: Activity) -> list[WorkerStatus]:
    return [
        WorkerStatus(
            rank=work["rank"],
            steps=work["steps"],
            collectives=work["collectives"],
            steps_per_second=work["pace"]["steps_per_second"] if work["pace"] else None,
            still_seconds=round(work["still"], 1),
            where=work["where"],
        )
        for work in activity["workers"]
    ]


def _pace(job: JobRecord, nodes: Mapping[str, Activity]) -> JobPace | None:
    paces = {name: [w["pace"] for w in node["workers"] if w["pace"]] for name, node in nodes.items()}
    slowest = {name: min(each, key=waiting_share) for name, each in paces.items() if each}
    return None if "stall" in job or "lives" in job else pace.explain(job["name"], slowest)


def _health(host: Host, survey: Survey) -> list[GpuHealth]:
    chosen = {gpu["uuid"] for gpu in chosen_gpus(host, survey)}
    return [gpu for gpu in survey["gpu_health"] if gpu["uuid"] in chosen]


def _gpu_troubles(survey: Survey, health: list[GpuHealth]) -> list[str]:
    """The power cap is not among them, as a busy GPU is meant to run at it."""
    troubles = []
    if (node := survey["node"]) and len(survey["gpus"]) < node["gpus"]:
        reason = survey["no_gpu_reason"] or f"nvidia-smi lists only {len(survey['gpus'])}"
        troubles.append(f"a GPU has vanished: {reason}. Look for Xid in dmesg, and reboot the host.")
    for gpu in health:
        if gpu["errors"]:
            troubles.append(
                f"GPU {gpu['index']} has had {gpu['errors']} uncorrected memory error(s). Reset it."
            )
        if reasons := [reason for reason in gpu["throttled"] if reason != "power cap"]:
            troubles.append(
                f"GPU {gpu['index']} is throttled ({', '.join(reasons)}). Check cooling and power."
            )
    return troubles


def _job(survey: Survey, name: str | None) -> JobRecord | None:
    job = survey["job"]
    return job if name is None or (job and job["name"] == name) else survey["last_of_name"]
