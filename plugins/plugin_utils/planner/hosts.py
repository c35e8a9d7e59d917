"""What a host lacks, and what makes it unfit."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from ipaddress import IPv4Network
from itertools import chain
from typing import TypedDict

from ...module_utils.contract.errors import listed
from ...module_utils.contract.survey import Survey
from . import pods
from .fleet import Fleet, Host
from .nodes import chosen_gpus
from .problems import Problems, shared

ENGINES = {
    "podman": "its `docker` command is Podman. Remove podman-docker, and wiretrain installs Docker.",
    "snap": (
        "its Docker is a snap, which cannot mount wiretrain's folders. Remove it with `snap remove docker`, "
        "which deletes its containers and images, and wiretrain installs the distribution's."
    ),
    "rootless": "root's `docker` command leads to a rootless engine. As root: docker context use default.",
}
GPU_REMEDIES = {
    "version mismatch": "Its driver has been upgraded since it was loaded. Reboot the host.",
    "Unable to determine": "A GPU has fallen off the bus. Reboot the host, or have it replaced.",
    "couldn't communicate": (
        "Its driver is not loaded, as after a kernel upgrade or with Secure Boot. Reinstall it, and reboot."
    ),
    "": "Install NVIDIA's driver, or set node_gpus=0 to train on the CPU.",
}
# The others get docker-ce from Docker's own repository.
DOCKER_RPMS = {"fedora": "moby-engine", "amzn": "docker"}


class Preparation(TypedDict):
    """The host role's orders."""

    steps: list[str]
    distribution: str
    package_manager: str | None
    port: int
    nvidia_repository: str
    docker_repository: str
    installs: bool
    rpms: list[str]


def prepare(host: Host, survey: Survey) -> Preparation:
    engine, firewall = survey["engine"], survey["firewall"]
    needs_restart = host.uses_gpus and (not survey["has_gpu_hook"] or engine["misses_hook"])
    missing = {} if survey["pod"] else _missing_packages(host, survey)
    steps = {
        **dict.fromkeys(missing, True),
        "create GPU devices at boot": host.uses_gpus and survey["lacks_gpu_unit"],
        "start Docker": engine["error"] is not None,
        "restart Docker": engine["error"] is None and needs_restart,
    }
    if firewall:
        steps[f"open the port in {firewall['name']}"] = not firewall["open"]
    return Preparation(
        steps=[step for step, needed in steps.items() if needed and not survey["pod"]],
        distribution=survey["distribution"],
        package_manager=survey["package_manager"],
        port=host.settings.mesh_port,
        nvidia_repository=host.settings.host_nvidia_repository.rstrip("/"),
        docker_repository=host.settings.host_docker_repository.rstrip("/"),
        installs=bool(missing),
        rpms=list(missing.values()),
    )


def _missing_packages(host: Host, survey: Survey) -> dict[str, str]:
    """The step that installs each, and its name where the host uses dnf."""
    missing = {}
    if not survey["has_wg"]:
        missing["install wireguard-tools"] = "wireguard-tools"
    if host.uses_gpus and not survey["has_gpu_hook"]:
        missing["install the NVIDIA Container Toolkit"] = "nvidia-container-toolkit"
    if not survey["engine"]["installed"]:
        missing["install Docker"] = DOCKER_RPMS.get(survey["distribution"], "docker-ce")
    if survey["lacks_docker_modules"]:
        missing["install the kernel's extra modules"] = f"kernel-modules-extra-{survey['system']['kernel']}"
    return missing


def check(
    fleet: Fleet, surveys: Mapping[str, Survey], *, changing: Collection[str], problems: Problems
) -> None:
    for names in shared({name: survey["identity"] for name, survey in surveys.items()}).values():
        problems.add(names, "these are one machine. List it once; job_procs sets its number of workers.")
    for name in changing:
        host, survey = fleet.hosts[name], surveys[name]
        checks = (_gpus, _data_dir) if survey["pod"] else (_system, _network, _gpus, _volumes, _data_dir)
        for message in chain(pods.check(fleet, name, survey), *(each(host, survey) for each in checks)):
            problems.add(name, message)


def warn_of_lost_rules(surveys: Mapping[str, Survey], warnings: Problems) -> None:
    for name, survey in surveys.items():
        if survey["engine"]["has_lost_rules"]:
            warnings.add(
                name,
                "Docker's rules are missing from its firewall, as after a flush or a reload, so containers "
                "may reach nothing. Restart Docker, unless you keep such rules yourself.",
            )


def _system(host: Host, survey: Survey) -> list[str]:
    found, engine, orders = [], survey["engine"], prepare(host, survey)
    if engine["kind"] in ENGINES:
        return [ENGINES[engine["kind"]]]
    if engine["error"] and not survey["can_run_containers"]:
        found.append(
            "this is itself a container, as on RunPod or Vast, and cannot run Docker. "
            "Leave node_runtime at auto."
        )
    if (installs := _missing_packages(host, survey)) and orders["package_manager"] is None:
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
        reason = str(survey["no_gpu_reason"]).rstrip(".")
        remedy = next(text for words, text in GPU_REMEDIES.items() if re.search(words, reason))
        return [f"no GPU: {reason}. {remedy}"]
    asked = len(settings.node_gpu_devices) or settings.node_gpus or len(gpus)
    if len(chosen_gpus(host, survey)) != asked:
        variable = "node_gpu_devices" if settings.node_gpu_devices else "node_gpus"
        return [f"{variable} asks for GPUs that it lacks. It has {len(gpus)}, numbered from 0."]
    if split := [str(gpu["index"]) for gpu in chosen_gpus(host, survey) if gpu["has_mig"]]:
        return [
            f"MIG is on for GPU {listed(split)}, and NCCL cannot train across its instances. Turn it off "
            "with `nvidia-smi -mig 0`, or choose other GPUs with node_gpu_devices."
        ]
    return []


def _volumes(host: Host, survey: Survey) -> list[str]:
    return [
        f"node_volumes names {source}, which does not exist. Create it, or correct the path."
        for source, folder in survey["volumes"].items()
        if not folder["exists"]
    ]


def _data_dir(host: Host, survey: Survey) -> list[str]:
    place = host.settings.node_data_dir or "(the state folder)"
    return [f"node_data_dir {place} is not a writable folder. Choose another."] * (
        not survey["data_dir"]["writable"]
    )
