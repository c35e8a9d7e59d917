"""Lets a job take its checkpoint along from members of the mesh that no longer take part in it."""

from __future__ import annotations

import socket

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import holdings
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.holdings import Holding
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    JobRecord,
    describe_job,
    is_active,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    HOLDING,
    Holdings,
    Inquiry,
    JobName,
    Refused,
    Tenancy,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA

from ..transport import calls


def inquire(request: Inquiry) -> Holdings:
    answers = calls.ask_all(request["addresses"], HOLDING, JobName(job=request["job"]))
    return Holdings(holdings={host: answers.get(host) for host in request["addresses"]})


def tenancy(request: JobName, current: JobRecord | None, host: str) -> Tenancy:
    last, active = NODE_DATA.last(_name(request)).salvage(), current if is_active(current) else None
    found = Tenancy(
        job=describe_job(active) if active else None,
        launch=active["launch"] if active else None,
        last=last["launch"] if last else None,
        last_number=last["number"] if last else 0,
    )
    if last and "office" in last and last["leader"] == host and not is_active(last):
        found["ended_in_term"] = last["office"]["term"]
    return found


def holding(request: JobName, host: str) -> Holding:
    return holdings.holding(NODE_DATA, _name(request), host)


def export(request: JobName, connection: socket.socket) -> None:
    with connection.makefile("wb") as stream:
        stream.writelines(holdings.export(NODE_DATA, _name(request)))


def _name(request: JobName) -> str:
    if "/" in request["job"] or request["job"].startswith("."):
        raise Refused("that is no job's name")
    return request["job"]
