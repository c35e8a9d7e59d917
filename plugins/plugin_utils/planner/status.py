"""The documents that `plan` and `status` publish."""

from __future__ import annotations

from collections.abc import Mapping

from ...module_utils.contract.jobs import JobRecord
from ...module_utils.contract.published import FleetPlan, FleetStatus, NodeStatus, UnknownJob
from ...module_utils.contract.survey import Survey
from .fleet import Fleet
from .launch import best_record
from .members import plan_table
from .nodes import chosen_gpus
from .problems import Problems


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
    return [f"{message} It counts as missing, and site.yml writes it anew." for message in survey["damage"]]


def fleet_status(
    fleet: Fleet,
    surveys: Mapping[str, Survey],
    failures: Mapping[str, str] = {},
    *,
    job_name: str | None = None,
) -> FleetStatus:
    """`failures` says why a host that SSH reaches has given no survey."""
    tables = [survey["membership"]["table"] for survey in surveys.values() if survey["membership"]]
    members = max(tables, key=lambda table: table["revision"])["members"] if tables else {}
    nodes: list[NodeStatus] = []
    for name, host in fleet.hosts.items():
        survey, member = surveys.get(name), members.get(name)
        status = survey["supervisor"] if survey else None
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
                "problems": damage(survey) if survey else [failures[name]] if name in failures else [],
            }
        )
    unknown = None if surveys else UnknownJob(name=None, state="unknown", launch=None, attempt=None)
    job = best_record({name: _job(survey, job_name) for name, survey in surveys.items()})
    return {"mesh": fleet.settings.mesh_name, "job": job or unknown, "nodes": nodes}


def _job(survey: Survey, name: str | None) -> JobRecord | None:
    job = survey["job"]
    return job if name is None or (job and job["name"] == name) else survey["last_of_name"]
