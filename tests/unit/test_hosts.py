"""What the planner orders for a host, and what it refuses."""

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.host import machine
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.adapter.variables import settings_from
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import hosts
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.fleet import Fleet, Host
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.problems import Problems

from . import factories
from .factories import engine

TOOLKIT = "install the NVIDIA Container Toolkit"
FOLDER = {"exists": True, "writable": True, "free_bytes": 1 << 40}


def host(name="a", *, trains=True, **variables):
    return Host(name, trains, settings_from(variables, pytest.fail))


def survey(**changes):
    """Of a host that lacks nothing."""
    return factories.survey("one", routes={"172.17.0.0/16": "docker0"}, gpus=factories.gpus(2)) | changes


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
    ("release", "rpm"),
    [
        ('ID="rocky"\nID_LIKE="rhel centos fedora"', "docker-ce"),
        ('ID="ol"\nID_LIKE="fedora"', "docker-ce"),
        ('ID="amzn"\nID_LIKE="fedora"', "docker"),
        ("ID=fedora", "moby-engine"),
    ],
)
def test_each_distribution_gets_docker_under_the_name_that_it_has(release, rpm, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "OS_RELEASE", tmp_path / "os-release")
    machine.OS_RELEASE.write_text(release)
    found = BARE | {"distribution": machine.distribution()}

    assert hosts.prepare(host(), found)["rpms"] == ["wireguard-tools", "nvidia-container-toolkit", rpm]


def test_a_kernel_without_dockers_modules_gets_those_of_its_own_version():
    orders = hosts.prepare(host(), survey(lacks_docker_modules=True, engine=engine(error="stopped")))

    assert (orders["rpms"], orders["steps"][-1]) == (["kernel-modules-extra-6.12.0"], "start Docker")


@pytest.mark.parametrize(
    ("found", "variables", "complaint"),
    [
        (survey(gpus=[], no_gpu_reason="Driver/library version mismatch"), {}, "Reboot the host"),
        (survey(gpus=[], no_gpu_reason="nvidia-smi is not installed"), {}, "Install NVIDIA's driver"),
        (survey(engine=engine(kind="podman", error="it is podman")), {}, "Remove podman-docker"),
        (survey(engine=engine(kind="snap", error="it is snap")), {}, "snap remove docker"),
        (survey(engine=engine(kind="rootless")), {}, "a rootless engine"),
        (survey(), {"node_gpus": 3}, "node_gpus asks for GPUs that it lacks. It has 2"),
        (survey(), {"node_gpu_devices": [1, 2]}, "node_gpu_devices asks for GPUs that it lacks"),
        (survey(gpus=[survey()["gpus"][0] | {"has_mig": True}]), {}, "MIG is on for GPU 0"),
        (survey(engine=NO_DOCKER, can_run_containers=False), {}, "itself a container"),
        (survey(package_manager=None, has_wg=False), {}, "install wireguard-tools by hand"),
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
        (survey(gpus=[]), {"node_gpus": 0}),
        (survey(), {"node_gpu_devices": ["gpu-0001", 0]}),
        (survey(package_manager=None), {}),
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
