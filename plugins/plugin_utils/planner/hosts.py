"""What a host lacks, and what makes it unfit."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from ipaddress import IPv4Network
from typing import TypedDict

from ...module_utils.contract.errors import listed
from ...module_utils.contract.survey import Survey
from .fleet import Fleet, Host
from .nodes import chosen_gpus
from .problems import Problems, shared

# The oldest Linux driver for each major version of CUDA.
DRIVER_FOR_CUDA = {11: 450, 12: 525, 13: 580}
PACKAGE_MANAGERS = {"debian": "apt", "ubuntu": "apt", "rhel": "dnf", "fedora": "dnf"}


class Preparation(TypedDict):
    """The host role's orders."""

    steps: list[str]
    distribution: str
    package_manager: str | None
    port: int
    nvidia_repository: str
    docker_repository: str


def prepare(host: Host, survey: Survey) -> Preparation:
    engine, firewall = survey["engine"], survey["firewall"]
    toolkit = host.uses_gpus and not survey["has_gpu_hook"]
    steps = {
        "install wireguard-tools": not survey["has_wg"],
        "install the NVIDIA Container Toolkit": toolkit,
        "install Docker": not engine["installed"],
        "create GPU devices at boot": host.uses_gpus and survey["lacks_gpu_unit"],
        "start Docker": engine["error"] is not None,
        "restart Docker": engine["error"] is None and (toolkit or (host.uses_gpus and engine["misses_hook"])),
    }
    if firewall:
        steps[f"open the port in {firewall['name']}"] = not firewall["open"]
    return Preparation(
        steps=[step for step, needed in steps.items() if needed],
        distribution=survey["distribution"],
        package_manager=PACKAGE_MANAGERS.get(survey["distribution"]),
        port=host.settings.mesh_port,
        nvidia_repository=host.settings.host_nvidia_repository.rstrip("/"),
        docker_repository=host.settings.host_docker_repository.rstrip("/"),
    )


def check(
    fleet: Fleet, surveys: Mapping[str, Survey], *, changing: Collection[str], problems: Problems
) -> None:
    for names in shared({name: survey["identity"] for name, survey in surveys.items()}).values():
        problems.add(names, "these are one machine. List it once; job_procs sets its number of workers.")
    for name in changing:
        host, survey = fleet.hosts[name], surveys[name]
        for found in (
            _system(host, survey),
            _network(host, survey),
            _gpus(host, survey),
            _folders(host, survey),
        ):
            for message in found:
                problems.add(name, message)


def _system(host: Host, survey: Survey) -> list[str]:
    found, engine, orders = [], survey["engine"], prepare(host, survey)
    if engine["error"] and not survey["can_run_containers"]:
        found.append(
            "this is itself a container, as on RunPod or Vast, and cannot run Docker. "
            "Rent a VM or a whole machine."
        )
    installs = [step for step in orders["steps"] if step.startswith("install")]
    if installs and orders["package_manager"] is None:
        found.append(f"its distribution has neither apt nor dnf, so {' and '.join(installs)} by hand.")
    running = engine["containers"] + ([host.settings.mesh_name] if survey["supervisor"] else [])
    if "restart Docker" in orders["steps"] and running and not host.settings.host_restart_docker:
        found.append(
            f"Docker needs a restart to hand out GPUs, which would stop {listed(running)}. Stop them, or set "
            "host_restart_docker=true."
        )
    return found


def _network(host: Host, survey: Survey) -> list[str]:
    settings = host.settings
    found = [
        f"mesh_subnet {settings.mesh_subnet} overlaps its route to {route} on {interface}. "
        "Choose another range."
        for route, interface in survey["routes"].items()
        if settings.mesh_subnet.overlaps(IPv4Network(route))
    ]
    holder = survey["engine"]["port_holder"]
    if holder != settings.mesh_name and (holder or survey["port_is_bound"]):
        taker = f"the container {holder}" if holder else "another program"
        found.append(f"mesh_port {settings.mesh_port} is taken by {taker}. Choose another.")
    return found


def _gpus(host: Host, survey: Survey) -> list[str]:
    if not host.uses_gpus:
        return []
    settings, gpus = host.settings, survey["gpus"]
    if not gpus:
        return [
            f"no GPU: {survey['no_gpu_reason']}. "
            "Install NVIDIA's driver, or set node_gpus=0 to train on the CPU."
        ]
    found = []
    asked = len(settings.node_gpu_devices) or settings.node_gpus or len(gpus)
    if len(chosen_gpus(host, survey)) != asked:
        variable = "node_gpu_devices" if settings.node_gpu_devices else "node_gpus"
        found.append(f"{variable} asks for GPUs that it lacks. It has {len(gpus)}, numbered from 0.")
    cuda = re.search(r"cuda[:-]?(\d\d)\b", settings.node_image)
    needed = DRIVER_FOR_CUDA.get(int(cuda[1]) if cuda else 0, min(DRIVER_FOR_CUDA.values()))
    if int(gpus[0]["driver"].partition(".")[0]) < needed:
        found.append(
            f"its NVIDIA driver is {gpus[0]['driver']}, and node_image needs {needed} or later. Upgrade the "
            "driver, or choose an image with an older CUDA."
        )
    return found


def _folders(host: Host, survey: Survey) -> list[str]:
    found = [
        f"node_volumes names {source}, which does not exist. Create it, or correct the path."
        for source, folder in survey["volumes"].items()
        if not folder["exists"]
    ]
    if not survey["data_dir"]["writable"]:
        found.append(
            f"node_data_dir {host.settings.node_data_dir or '(the state folder)'} is not a writable folder. "
            "Choose another."
        )
    return found
