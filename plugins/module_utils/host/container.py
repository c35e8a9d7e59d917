"""The node's container: what it should be, what it is, and how to make one."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from ..commands import CommandError, run, succeeds
from ..contract.errors import WiretrainError
from ..contract.nodes import SYSCTLS, Software, gpus_flag
from . import machine
from .engine import MESH_LABEL
from .inside import CANNOT_IMPORT, SOFTWARE, SUPERVISOR, software_in

WIREGUARD_GO_LABEL = "wiretrain.wireguard-go"
BATCH_LABEL = "wiretrain.batch-scheduling"


@dataclass(frozen=True)
class Container:
    """The settings that a container cannot change. Comparing two of these finds drift."""

    image: str
    hostname: str
    networks: list[str]
    ports: list[str]
    mounts: list[str]
    devices: list[str]
    gpus: str | None  # The value of --gpus.
    shm_bytes: int
    capabilities: list[str] = field(default_factory=lambda: ["NET_ADMIN"])
    security_options: list[str] = field(default_factory=lambda: ["no-new-privileges"])
    sysctls: dict[str, str] = field(default_factory=SYSCTLS.copy)
    privileged: bool = False
    userns: str = ""  # `host` where the engine remaps users: the node's files and the workers' ids are real.
    wireguard_go: str = ""  # Digest of the downloaded program; empty where the image's own is used.
    batch: bool = False  # Whether wireguard-go gets SCHED_BATCH, which it can only get as it starts.

    @classmethod
    def observed(cls, inspected: Any) -> Container:
        host, labels = inspected["HostConfig"], inspected["Config"]["Labels"] or {}
        request = next(iter(host["DeviceRequests"] or []), None)
        return cls(
            image=inspected["Config"]["Image"],
            hostname=inspected["Config"]["Hostname"],
            networks=sorted(inspected["NetworkSettings"]["Networks"]),
            ports=sorted(
                f"{binding['HostPort']}:{port}"
                for port, bindings in (host["PortBindings"] or {}).items()
                for binding in bindings
            ),
            mounts=sorted(host["Binds"] or []),
            devices=sorted(device["PathOnHost"] for device in host["Devices"] or []),
            gpus=gpus_flag(request["Count"], request["DeviceIDs"]) if request else None,
            shm_bytes=host["ShmSize"],
            capabilities=sorted(name.removeprefix("CAP_") for name in host["CapAdd"] or []),
            security_options=sorted(host["SecurityOpt"] or []),
            sysctls=host.get("Sysctls") or {},
            privileged=host["Privileged"],
            userns=host["UsernsMode"],
            wireguard_go=labels.get(WIREGUARD_GO_LABEL, ""),
            batch=labels.get(BATCH_LABEL) == str(True),
        )

    def arguments(self, name: str, mesh_name: str) -> list[str]:
        """For `docker run`, up to the supervisor's own."""
        repeated = {
            "--network": self.networks,
            "--publish": self.ports,
            "--volume": self.mounts,
            "--device": self.devices,
            "--cap-add": self.capabilities,
            "--security-opt": self.security_options,
            "--userns": [self.userns] * bool(self.userns),
            "--sysctl": [f"{key}={value}" for key, value in self.sysctls.items()],
            "--log-opt": ["max-size=5m", "max-file=2"],
        }
        return [
            *(f"{flag}={value}" for flag, values in repeated.items() for value in values),
            # CUDA images ask for every GPU, and get them where nvidia is the default runtime.
            f"--gpus={self.gpus}" if self.gpus else "--env=NVIDIA_VISIBLE_DEVICES=void",
            f"--name={name}",
            f"--label={MESH_LABEL}={mesh_name}",
            f"--label={WIREGUARD_GO_LABEL}={self.wireguard_go}",
            f"--label={BATCH_LABEL}={self.batch}",
            f"--hostname={self.hostname}",
            f"--shm-size={self.shm_bytes}",
            "--log-driver=json-file",
            "--no-healthcheck",
            "--init",
            "--user=0:0",
            "--workdir=/",
            "--entrypoint=python3",
            self.image,
            *SUPERVISOR,
        ]


def remove(name: str) -> None:
    run("docker", "rm", "--force", "--volumes", name)


def start(name: str, container: Container) -> None:
    _run(name, "--detach", "--restart=always", *container.arguments(name, name), "supervise")


def try_out(wanted: Container, worker: list[str], *, name: str, mesh_name: str) -> Software:
    """Start a throwaway container with the wanted settings, and return the software that a worker finds.

    It publishes a port of Docker's choice on the host's loopback, so a node that runs is not disturbed.
    """
    ports = [f"127.0.0.1::{port.partition(':')[2]}" for port in wanted.ports]
    arguments = replace(wanted, ports=ports).arguments(name, mesh_name)
    try:
        return software_in(_run(name, "--rm", *arguments, "try-out", *worker, "python3", "-c", SOFTWARE))
    except CommandError as error:
        if "sysctl" in str(error) or "/proc/sys/" in str(error):
            raise WiretrainError(f"no container starts with these node_sysctls: {error}") from error
        if "Traceback" in str(error):
            raise WiretrainError(f"workers cannot import torch: {error}\n{CANNOT_IMPORT}") from error
        raise


def has_unlimited_memlock(inspected: Any) -> bool:
    return any(limit["Name"] == "memlock" for limit in inspected["HostConfig"]["Ulimits"] or [])


def _run(name: str, *arguments: str) -> str:
    """NCCL pins memory and DataLoaders share files, but a restricted host refuses to lift those limits."""
    files = f"--ulimit=nofile={machine.most_open_files()}"
    choices = [["--ulimit=memlock=-1", files], [files], []]
    while True:
        try:
            return run("docker", "run", *choices.pop(0), *arguments, timeout=600)
        except CommandError as error:
            succeeds("docker", "rm", "--force", "--volumes", name)
            if "rlimit" not in str(error) or not choices:
                raise
