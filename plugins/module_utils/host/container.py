"""The node's container: what it should be, what it is, and how to make one."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..commands import CommandError, run, succeeds
from ..contract.errors import WiretrainError
from ..contract.files import digest_of
from ..contract.nodes import SYSCTLS, Software, gpus_flag
from ..contract.schema import parse
from ..contract.state import NODE_STATE
from .engine import MESH_LABEL

MTU_OPTION = "com.docker.network.driver.mtu"
WIREGUARD_GO_LABEL = "wiretrain.wireguard-go"
BATCH_LABEL = "wiretrain.batch-scheduling"
GPU_CONTROL_DEVICES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
VERSIONS = """
import json, torch, torch.distributed as dist
nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None
print(json.dumps({"torch": torch.__version__, "nccl": nccl, "visible_gpus": torch.cuda.device_count()}))
"""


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
            wireguard_go=labels.get(WIREGUARD_GO_LABEL, ""),
            batch=labels.get(BATCH_LABEL) == str(True),
        )

    def arguments(self, name: str) -> list[str]:
        repeated = {
            "--network": self.networks,
            "--publish": self.ports,
            "--volume": self.mounts,
            "--device": self.devices,
            "--cap-add": self.capabilities,
            "--security-opt": self.security_options,
            "--sysctl": [f"{key}={value}" for key, value in self.sysctls.items()],
            "--log-opt": ["max-size=5m", "max-file=2"],
        }
        return [
            *(f"{flag}={value}" for flag, values in repeated.items() for value in values),
            # CUDA images ask for every GPU, and get them where nvidia is the default runtime.
            f"--gpus={self.gpus}" if self.gpus else "--env=NVIDIA_VISIBLE_DEVICES=void",
            f"--name={name}",
            f"--label={MESH_LABEL}={name}",
            f"--label={WIREGUARD_GO_LABEL}={self.wireguard_go}",
            f"--label={BATCH_LABEL}={self.batch}",
            f"--hostname={self.hostname}",
            f"--shm-size={self.shm_bytes}",
            "--log-driver=json-file",
            "--restart=always",
            "--no-healthcheck",
            "--init",
            "--user=0:0",
            "--workdir=/",
            "--entrypoint=python3",
            self.image,
            *("-I", "-S", str(NODE_STATE.supervisor), "supervise"),
        ]


def gpu_devices(minors: list[int]) -> list[str]:
    """Docker does not know of the devices that NVIDIA's hook adds, so `systemctl daemon-reload` takes
    them away again. NVIDIA's remedy is to name them to Docker as well."""
    paths = [*GPU_CONTROL_DEVICES, *(f"/dev/nvidia{minor}" for minor in minors)] if minors else []
    return [path for path in paths if Path(path).exists()]


def create_gpu_devices() -> None:
    """The driver makes its device files only at first use."""
    succeeds("nvidia-container-cli", "--load-kmods", "info")


def create_network(name: str, *, mtu: int, ipv6: bool) -> None:
    options = [f"--opt={MTU_OPTION}={mtu}", f"--label={MESH_LABEL}={name}"]
    if ipv6:  # Before version 27, Docker has no range of its own to take one from.
        digest = digest_of(name)
        options += ["--ipv6", f"--subnet=fd77:{digest[:4]}:{digest[4:8]}::/64"]
    run("docker", "network", "create", *options, name)


def remove(name: str) -> None:
    run("docker", "rm", "--force", "--volumes", name)


def try_sysctls(wanted: Container) -> None:
    """Only the kernel knows which it takes, and a typing error must not cost the node that runs."""
    flags = [f"--sysctl={key}={value}" for key, value in wanted.sysctls.items()]
    flags += [f"--network={network}" for network in wanted.networks]
    try:
        run("docker", "run", "--rm", *flags, "--entrypoint=python3", wanted.image, "--version", timeout=300)
    except CommandError as error:
        raise WiretrainError(f"no container starts with these node_sysctls: {error}") from error


def start(name: str, container: Container) -> None:
    """NCCL wants to pin memory without limit, but a restricted host refuses to lift the limit."""
    try:
        try:
            run("docker", "run", "--detach", "--ulimit=memlock=-1", *container.arguments(name), timeout=300)
        except CommandError as error:
            if "rlimit" not in str(error):
                raise
            remove(name)
            run("docker", "run", "--detach", *container.arguments(name), timeout=300)
    except CommandError as error:
        succeeds("docker", "rm", "--force", name)
        if "could not select device driver" in str(error):
            raise WiretrainError(
                "Docker cannot hand out GPUs, as it was started before the NVIDIA Container Toolkit was "
                "installed. Restart Docker."
            ) from error
        raise


def has_unlimited_memlock(inspected: Any) -> bool:
    return any(limit["Name"] == "memlock" for limit in inspected["HostConfig"]["Ulimits"] or [])


def versions(name: str, user: str) -> Software:
    """Import torch as a worker would, which also shows that a worker can."""
    try:
        output = run("docker", "exec", f"--user={user}", name, "python3", "-c", VERSIONS, timeout=600)
    except CommandError as error:
        raise WiretrainError(
            f"user {user} cannot import torch in node_image: {error}\nPut the Python that has torch first "
            "on the image's PATH. If only the image's own user can read it, set node_user to that user."
        ) from error
    return parse(Software, output.splitlines()[-1])
