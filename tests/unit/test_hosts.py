"""What the planner orders for a host, and what it refuses."""

import pytest

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.adapter.variables import settings_from
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import hosts
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.fleet import Fleet, Host
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.problems import Problems

TOOLKIT = "install the NVIDIA Container Toolkit"
FOLDER = {"exists": True, "writable": True, "free_bytes": 1 << 40}


def host(name="a", *, trains=True, **variables):
    return Host(name, trains, settings_from(variables, pytest.fail))


def gpus(driver="580.65.06"):
    return [{"index": n, "uuid": f"GPU-{n}f", "name": "H100", "driver": driver, "minor": n} for n in range(2)]


def engine(**changes):
    return {
        "installed": True,
        "error": None,
        "containers": [],
        "port_holder": None,
        "misses_hook": False,
    } | changes


def survey(**changes):
    """Of a host that lacks nothing."""
    return {
        "identity": "one",
        "distribution": "ubuntu",
        "can_run_containers": True,
        "routes": {"172.17.0.0/16": "docker0"},
        "port_is_bound": False,
        "firewall": None,
        "gpus": gpus(),
        "no_gpu_reason": None,
        "has_wg": True,
        "has_gpu_hook": True,
        "lacks_gpu_unit": False,
        "engine": engine(),
        "data_dir": FOLDER,
        "volumes": {},
        "supervisor": None,
    } | changes


def complaints(found, **variables):
    problems = Problems()
    hosts.check(Fleet({"a": host(**variables)}), {"a": found}, changing=["a"], problems=problems)
    return problems.lines()


NO_DOCKER = engine(installed=False, error="cannot run docker")
BARE = survey(has_wg=False, has_gpu_hook=False, lacks_gpu_unit=True, engine=NO_DOCKER)


@pytest.mark.parametrize(
    ("found", "steps"),
    [
        (survey(), []),
        (
            BARE,
            [
                "install wireguard-tools",
                TOOLKIT,
                "install Docker",
                "create GPU devices at boot",
                "start Docker",
            ],
        ),
        (survey(has_gpu_hook=False), [TOOLKIT, "restart Docker"]),
        (survey(has_gpu_hook=False, engine=engine(error="stopped")), [TOOLKIT, "start Docker"]),
        # An earlier run was cut off between the toolkit and the restart.
        (survey(engine=engine(misses_hook=True)), ["restart Docker"]),
        (survey(firewall={"name": "ufw", "open": False}), ["open the port in ufw"]),
        (survey(firewall={"name": "firewalld", "open": True}), []),
    ],
)
def test_only_what_is_missing_is_ordered(found, steps):
    assert hosts.prepare(host(), found)["steps"] == steps
    assert complaints(found) == []


@pytest.mark.parametrize("without_gpus", [host(node_gpus=0), host(trains=False)])
def test_a_host_that_uses_no_gpu_gets_nothing_of_nvidias(without_gpus):
    found = survey(gpus=[], has_gpu_hook=False, lacks_gpu_unit=True, engine=engine(misses_hook=True))
    assert hosts.prepare(without_gpus, found)["steps"] == []


@pytest.mark.parametrize(
    ("distribution", "manager"), [("debian", "apt"), ("ubuntu", "apt"), ("rhel", "dnf"), ("fedora", "dnf")]
)
def test_the_distribution_chooses_the_package_manager(distribution, manager):
    assert hosts.prepare(host(), BARE | {"distribution": distribution})["package_manager"] == manager


@pytest.mark.parametrize(
    ("found", "variables", "complaint"),
    [
        (survey(gpus=[], no_gpu_reason="Driver/library version mismatch"), {}, "no GPU: Driver/library"),
        (survey(gpus=gpus("575.57.08")), {}, "driver is 575.57.08, and node_image needs 580"),
        (survey(gpus=gpus("470.57")), {"node_image": "nvidia/cuda:12.4.1-base"}, "needs 525"),
        (survey(gpus=gpus("418.87")), {"node_image": "team/torch:2"}, "needs 450"),
        (survey(), {"node_gpus": 3}, "node_gpus asks for GPUs that it lacks. It has 2"),
        (survey(), {"node_gpu_devices": [1, 2]}, "node_gpu_devices asks for GPUs that it lacks"),
        (survey(engine=NO_DOCKER, can_run_containers=False), {}, "itself a container"),
        (survey(distribution="Linux", has_wg=False), {}, "install wireguard-tools by hand"),
        (survey(has_gpu_hook=False, engine=engine(containers=["db"])), {}, "would stop db"),
        (survey(has_gpu_hook=False, supervisor={"job": None}), {}, "would stop wiretrain"),
        (survey(port_is_bound=True), {}, "51820 is taken by another program"),
        (survey(engine=engine(port_holder="wiretrain")), {"mesh_name": "second"}, "the container wiretrain"),
        (survey(), {"mesh_subnet": "172.17.5.0/24"}, "overlaps its route to 172.17.0.0/16 on docker0"),
        (survey(volumes={"/sets": FOLDER | {"exists": False}}), {}, "/sets, which does not exist"),
        (survey(data_dir=FOLDER | {"writable": False}), {"node_data_dir": "/ro"}, "/ro is not a writable"),
    ],
)
def test_a_fault_is_named_once(found, variables, complaint):
    (line,) = complaints(found, **variables)
    assert line.startswith("a: ")
    assert complaint in line


@pytest.mark.parametrize(
    ("found", "variables"),
    [
        (survey(gpus=gpus("535.104.05")), {"node_image": "pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime"}),
        (survey(gpus=[]), {"node_gpus": 0}),
        (survey(), {"node_gpu_devices": ["gpu-1F", 0]}),
        (survey(distribution="Linux"), {}),
        (survey(has_gpu_hook=False, engine=engine(containers=["db"])), {"host_restart_docker": True}),
        (survey(port_is_bound=True, engine=engine(port_holder="wiretrain")), {}),
    ],
)
def test_what_resembles_a_fault_passes(found, variables):
    assert complaints(found, **variables) == []


def test_two_names_for_one_machine_are_refused_even_outside_the_limit():
    problems, fleet = Problems(), Fleet({name: host(name) for name in "ab"})
    hosts.check(fleet, {"a": survey(), "b": survey()}, changing=["a"], problems=problems)
    (line,) = problems.lines()
    assert line.startswith("a, b: these are one machine")
