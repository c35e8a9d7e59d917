"""The commands that a launch runs on a node, all as the workers' user."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import digest_of
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    Launch,
    Order,
    run_of,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import Plan
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Verdict
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import IslandSettings
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import (
    CHANNELS,
    SyncOrders,
)

from .environment import OWN_PROGRAM, in_users_python
from .warm import WANTED

SHIM = [*OWN_PROGRAM, "shim", str(CHANNELS.root)]
# A coordinator hosts the rendezvous without taking part in it.
BARE_STORE = (
    "import signal, sys; from torch.distributed import TCPStore;"
    "store = TCPStore(sys.argv[1], int(sys.argv[2]), is_master=True, wait_for_workers=False); signal.pause()"
)
# The names of these programs in the log.
MIRROR, GPU_CHECK, COMMAND, TORCHRUN = "checkpoints", "gpu-check", "command", "torchrun"
# etcd's data is worth nothing after the attempt, and what a killed server has left could stop the next.
ETCD = 'rm -rf "$HOME/.etcd" && exec etcd --data-dir "$HOME/.etcd" "$@"'


class Program(NamedTuple):
    name: str
    command: list[str]  # For torchrun, only its arguments.
    folder: Path = Path("/")
    feed: Path = Path(os.devnull)  # Its input. The supervisor opens it, so it may be for root alone.
    with_packages: bool = True  # Those of job_setup.
    env: Mapping[str, str] = {}
    gpus: Sequence[str] = ()  # For torchrun to check first, as it has torch loaded.


def preparation(order: Order, sync: SyncOrders, *, again: bool) -> list[Program]:
    """A node that restarts only checks its code and its GPUs `again`."""
    launch, host = order["launch"], order["host"]
    steps = [Program("sync", [*OWN_PROGRAM, "sync", json.dumps(sync), str(CHANNELS.root)])]
    steps += _gpu_check(order, with_packages=again)
    if again or not launch["nodes"][host]["procs"]:
        return steps
    if (source := launch.get("checkpoint_from")) and (source["address"] or source["host"] == host):
        take_in = [
            *OWN_PROGRAM,
            "take-in",
            str(NODE_DATA.snapshots(run_of(launch))),
            str(launch["checkpoint_dir"]),
        ]
        if source["address"]:
            steps.append(Program("checkpoint-copy", [*take_in, source["host"], source["address"]]))
        else:
            seed = NODE_DATA.seeds / launch["id"]
            steps.append(Program("checkpoint-copy", [*take_in, "job_resume_from"], feed=seed))
    if launch["setup"]:
        stamp = f".made-{digest_of([launch['setup'], order.get('recipe'), sys.version])}"
        venv = in_users_python("packages", str(NODE_DATA.packages(run_of(launch))), stamp)
        steps.append(Program("setup-environment", venv, with_packages=False))
        steps.append(Program("setup", [*OWN_PROGRAM, "setup", launch["setup"]], NODE_DATA.current_src))
    return steps


def _gpu_check(order: Order, *, with_packages: bool = True) -> list[Program]:
    command = in_users_python("gpu_check", str(CHANNELS.events), *order.get("gpus", []))
    return [Program(GPU_CHECK, command, with_packages=with_packages)] if order.get("gpus") else []


def training(order: Order, nodes: world.Nodes, *, attempt: int) -> list[Program]:
    launch, host = order["launch"], order["host"]
    # A GPU's death may be what ended the last attempt, and job_setup may have brought another torch.
    checks = attempt > 1 or launch["setup"]
    if "shell" in launch:
        place = world.command_environment(nodes, host, order["env"])
        place["WIRETRAIN_OUTCOMES"] = str(CHANNELS.outcomes)
        command = Program(COMMAND, [*OWN_PROGRAM, "command", str(CHANNELS.root)], env=place)
        return [*(_gpu_check(order) if checks else []), command]
    arguments = world.torchrun_arguments(launch, nodes, host, attempt=attempt)
    steps = [
        Program(TORCHRUN, [*arguments, "--no-python", *SHIM], gpus=order.get("gpus", []) if checks else [])
    ]
    if launch["rendezvous"] == "etcd":
        check = [
            world.endpoint(launch, nodes),
            json.dumps(launch["rdzv_conf"]),
            str(launch["join_timeout"] // 2),
        ]
        steps.insert(0, Program("etcd-check", [*OWN_PROGRAM, "check-etcd", *check]))
    return steps


def warm_workers(order: Order) -> dict[str, str]:
    """The variable that has torchrun start them, unless they could not be what cold ones are."""
    launch, folder = order["launch"], NODE_DATA.current_src
    script, procs = launch["command"][0], launch["nodes"][order["host"]]["procs"]
    paths = {**os.environ, **order["env"]}.get("PYTHONPATH", "").split(os.pathsep)
    sees_code = any((folder / path).is_relative_to(folder) for path in paths if path)
    if script.startswith("-") or sees_code or any("numa" in word for word in launch["torchrun_args"]):
        return {}
    env = {"WIRETRAIN_ROUNDS": ""} if "islands" in launch else {}
    if launch["checkpoint_dir"]:
        env["WIRETRAIN_CHECKPOINT_DIR"] = launch["checkpoint_dir"]
    if procs > 1 and "OMP_NUM_THREADS" not in {*os.environ, *order["env"]}:
        env["OMP_NUM_THREADS"] = "1"  # As torchrun will.
    return {WANTED: json.dumps({"shims": [SHIM, procs], "script": script, "folder": str(folder), "env": env})}


def island_environment(launch: Launch, verdict: Verdict, host: str) -> dict[str, str]:
    nodes = verdict["nodes"]
    settings = IslandSettings(
        host=host,
        incarnation=verdict["attempt"],
        timeout=launch["peer_timeout"],
        bits=launch["islands"]["bits"],
        is_even=len({nodes[name]["procs"] for name in world.trainers(nodes)}) == 1,
    )
    return {
        "WIRETRAIN_ISLAND": str(nodes[host]["node_rank"]),
        "WIRETRAIN_ISLANDS": str(len(world.trainers(nodes))),
        "WIRETRAIN_ROUNDS": json.dumps(settings),
    }


def services(
    launch: Launch, nodes: world.Nodes, host: str, *, attempt: int, everyone: world.Nodes
) -> list[Program]:
    """`nodes` form a world with this host. With islands, `everyone` has the others too."""
    node, found = nodes[host], []
    if host == world.store_host(launch, nodes) and "shell" not in launch:
        if launch["rendezvous"] == "etcd":
            found.append(Program("etcd", _etcd_server(node["address"], launch["store_port"])))
        elif not node["procs"]:
            store = [sys.executable, "-c", BARE_STORE, node["address"], str(launch["store_port"])]
            found.append(Program("store", store))
    if launch["checkpoint_dir"] and node["procs"]:
        ring = world.trainers(everyone)
        others = [*ring[ring.index(host) + 1 :], *ring[: ring.index(host)]]
        plan = Plan(
            host=host,
            addresses={name: nodes[name]["address"] for name in world.trainers(nodes)},
            epoch=[launch["number"], attempt],
            cut_short=attempt > 1 or not launch["follows_success"],
            islands={name: everyone[name]["address"] for name in others} if "islands" in launch else None,
            procs=node["procs"],
            folder=launch["checkpoint_dir"],
            store=str(NODE_DATA.snapshots(run_of(launch))),
            channels=str(CHANNELS.root),
        )
        found.append(Program(MIRROR, [*OWN_PROGRAM, "mirror", json.dumps(plan)]))
    return found


def _etcd_server(address: str, port: int) -> list[str]:
    url = f"http://{address}:{port}"
    return [
        *("/bin/sh", "-c", ETCD, "etcd", "--enable-v2=true", "--logger=zap", "--log-level=error"),
        *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}"),
    ]
