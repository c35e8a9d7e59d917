"""A supervisor's answers about the snapshots on its disk, also of jobs that it no longer takes part in."""

from __future__ import annotations

from functools import partial

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import holdings
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    HOLDING,
    Empty,
    Held,
    Holdings,
    Inquiry,
    JobName,
    Refused,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import NEWEST
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import Snapshot
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA

from ..transport import blobs, calls


def inquire(request: Inquiry) -> Holdings:
    answers = calls.ask_all(request["addresses"], HOLDING, JobName(job=request["job"]))
    return Holdings(holdings={h: answers[h]["runs"] if h in answers else None for h in request["addresses"]})


def holding(request: JobName, host: str) -> Held:
    return Held(runs=holdings.holdings(NODE_DATA, [request["job"]], host))


def store(run: str) -> calls.Routes:
    def newest(_: Empty) -> Snapshot:
        state = holdings.snapshot_state(NODE_DATA, run)
        if not (state and state["snapshots"]):
            raise Refused("it no longer holds a checkpoint")
        return state["snapshots"][0]

    routes = calls.Routes()
    routes.add(NEWEST, newest)
    blobs.add_route(routes, partial(holdings.open_blob, NODE_DATA, checked(run)))
    return routes


def checked(name: str) -> str:
    if "/" in name or name.startswith("."):
        raise Refused("that cannot be the id of a run or a launch")
    return name
