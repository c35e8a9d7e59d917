"""Lets a job take its checkpoint along from members of the mesh that no longer take part in it."""

from __future__ import annotations

import socket
from concurrent.futures import ThreadPoolExecutor

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import holdings
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.holdings import Holding
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    HOLDING,
    Holdings,
    Inquiry,
    JobName,
    Refused,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA

from .. import rpc

PARALLEL_MEMBERS = 64


def inquire(request: Inquiry) -> Holdings:
    def ask(address: str) -> Holding | None:
        try:
            return rpc.ask(address, HOLDING, JobName(job=request["job"]))
        except (OSError, WiretrainError):
            return None

    with ThreadPoolExecutor(PARALLEL_MEMBERS) as pool:
        return Holdings(
            holdings=dict(zip(request["addresses"], pool.map(ask, request["addresses"].values())))
        )


def holding(request: JobName, host: str) -> Holding:
    return holdings.holding(NODE_DATA, _name(request), host)


def export(request: JobName, connection: socket.socket) -> None:
    with connection.makefile("wb") as stream:
        stream.writelines(holdings.export(NODE_DATA, _name(request)))


def _name(request: JobName) -> str:
    if "/" in request["job"] or request["job"].startswith("."):
        raise Refused("that is no job's name")
    return request["job"]
