"""Builders of what the planner takes: a healthy value by default, with keywords for what a test is about."""

import hashlib
from base64 import b64encode
from copy import deepcopy
from functools import cache

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.holdings import Holding
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import JobRecord, run_of
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.nodes import NodeRecord
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.survey import Survey
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.adapter import variables
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.fleet import Fleet, Host
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.members import plan_table
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.problems import Problems
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer import collection

GIB = 1 << 30
SUPERVISOR_VERSION = collection.supervisor_version()


@cache
def key(seed):
    return b64encode(hashlib.sha256(str(seed).encode()).digest()).decode()


def settings(**given):
    return variables.settings_from(given, pytest.fail)


def fleet(trainers="abc", *, coordinator=None, host_vars=None, **all_vars):
    """Variables are written as in an inventory. The hosts train on the CPU unless node_gpus is given."""

    def host(name):
        given = {"node_gpus": 0, "mesh_endpoint": f"{name}.example", **all_vars}
        return Host(name, name != coordinator, settings(**given | (host_vars or {}).get(name, {})))

    return Fleet({name: host(name) for name in [*trainers, *filter(None, [coordinator])]})


def gpus(count, **changes):
    gpu = {"name": "H100", "driver": "580.65", "capability": "9.0", "has_mig": False} | changes
    return [{"index": index, "uuid": f"GPU-{index:04x}", "minor": 7 - index, **gpu} for index in range(count)]


def engine(**changes):
    return {
        "kind": "docker",
        "installed": True,
        "error": None,
        "containers": [],
        "port_holder": None,
        "misses_hook": False,
        "has_lost_rules": False,
        "version": "28.2.2",
        "settings": {},
    } | changes


def system(**changes):
    facts = {"name": "Debian", "kernel": "6.12.0", "architecture": "x86_64", "python": "3.13.5"}
    return facts | {"gpu_toolkit": None} | changes


def folder(**changes):
    return {"exists": True, "writable": True, "free_bytes": 100 * GIB} | changes


def survey(name, **changes):
    """A prepared host that is in no mesh yet."""
    blank = Survey(
        identity=f"machine-{name}",
        system=system(),
        distribution="debian",
        package_manager="apt",
        lacks_docker_modules=False,
        can_run_containers=True,
        pod=None,
        ssh_keys=[],
        memory_bytes=64 * GIB,
        login_user="1000:1000",
        login_groups=[],
        routes={},
        uplink_mtu=1500,
        local_addresses=[],
        port_is_bound=False,
        firewall=None,
        gpus=[],
        gpu_health=[],
        no_gpu_reason=None,
        has_wg=True,
        has_gpu_hook=True,
        lacks_gpu_unit=False,
        engine=engine(),
        image_digest="sha256:base",
        data_dir=folder(),
        volumes={},
        public_key=None,
        next_public_key=None,
        membership=None,
        config_is_intact=False,
        node=None,
        spec_that_holds=None,
        unreadable_mounts=[],
        unwritable_mounts=[],
        supervisor=None,
        holds_code=False,
        datasets={},
        history=[],
        queue=[],
        job=None,
        last_of_name=None,
        runs=[],
        own_names=[],
        usage=None,
        elsewhere=None,
        damage=[],
    )
    return blank | changes


def node(host):
    count = (host.settings.node_gpus or 2) if host.uses_gpus else 0
    return NodeRecord(
        container=host.settings.mesh_name,
        image=host.settings.node_image,
        image_digest="sha256:base",
        recipe="recipe",
        architecture="amd64",
        user="1000:1000",
        data_dir="/var/lib/wiretrain/wiretrain/data",
        gpus=count,
        visible_gpus=count,
        writable_mounts=[],
        memlock=True,
        torch="2.13.0",
        nccl="2.28.9" if count else None,
    )


def table(of_fleet, surveys, *, changing=None):
    """Plan the member table, or raise the run's problems."""
    problems = Problems()
    planned = plan_table(
        of_fleet, surveys, changing=list(surveys) if changing is None else changing, problems=problems
    )
    problems.raise_any()
    return planned


def provisioned(of_fleet):
    """The surveys of a fleet whose nodes are all up."""
    surveys = {name: survey(name, public_key=key(name)) for name in of_fleet.hosts}
    planned = table(of_fleet, surveys)
    for name, host in of_fleet.hosts.items():
        surveys[name].update(
            membership={"host": name, "table": deepcopy(planned)},
            config_is_intact=True,
            node=node(host),
            gpus=gpus(node(host)["gpus"]),
            volumes={mount.split(":")[0]: folder() for mount in host.settings.node_volumes},
            supervisor={
                "version": SUPERVISOR_VERSION,
                "tunnel": {"implementation": "kernel", "error": None, "ipv6": False, "peers": {}},
                "links": {},
            },
        )
    return surveys


def job(hosts="abc", **changes):
    record = JobRecord(
        name="default",
        launch="0001-abcdef",
        number=1,
        identity="identity",
        terms="terms",
        issued="token",
        hosts=list(hosts),
        leader=hosts[0],
        state="running",
        attempt=1,
        detail="",
        nodes={},
        warning=None,
        failure=None,
        restarts=[],
        restarts_left=0,
        started_by="ada@laptop",
        commit=None,
        started_at=0.0,
        ended_at=None,
    )
    return record | changes


def holding(record, **changes):
    held = Holding(
        run=run_of(record),
        job=record,
        launch=None,
        folders=[record["folder"]] if "folder" in record else [],
        fetched_by=[],
        checkpoint=None,
        has_helpers_checkpoint=False,
    )
    return held | changes


def with_job(surveys, **changes):
    """Record a launch on every host."""
    for each in surveys.values():
        each["job"] = each["last_of_name"] = job(list(surveys), **changes)
        each["runs"] = [holding(each["job"])]
    return surveys
