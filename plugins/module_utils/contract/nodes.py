"""The container that a host should run, and the record of the one that it does."""

from pathlib import Path
from typing import Literal, Optional, TypedDict, Union

from .documents import Format
from .gpus import Gpu

AUTO_IMAGE = "auto"
POD_IMAGE = "a pod's own"  # Begins the image's name in a pod's record.
SYSCTLS = {
    # Lets a node relay. Its firewall drops forwarded packets unless it is a relay.
    "net.ipv4.ip_forward": "1",
    "net.ipv4.conf.all.send_redirects": "0",
    "net.ipv4.conf.default.send_redirects": "0",
    # Docker lets any user bind any port. Supervisors recognise each other by ports that only root can bind.
    "net.ipv4.ip_unprivileged_port_start": "1024",
}


class Download(TypedDict):
    urls: list[str]  # Mirrors of one file: a Debian package, or the program itself.
    sha256: str


class TuningSpec(TypedDict, total=False):
    batch: bool
    congestion_control: str
    sysctls: dict[str, str]
    wireguard_go: Union[Download, Literal["auto", "image"]]
    wireguard_go_ipv6: bool


class _PodTerms(TuningSpec, total=False):
    is_direct: bool  # The node is the host itself, which is a pod.
    dials_pods: bool  # A container needs ssh for that.


class NodeSpec(_PodTerms):
    image: str
    python: Optional[str]  # The image's Python that has torch. None: find it.
    packages: list[str]
    requirements: Optional[str]
    constraints: Optional[str]  # For pip.
    hostname: str
    subnet: str
    keep_clear: list[str]  # Networks that the node's bridge must not hide.
    port: int
    network_mtu: int
    ipv6: bool
    gpus: Optional[str]  # The value of --gpus.
    gpu_minors: list[int]
    chosen_gpus: list[Gpu]
    shm_bytes: int
    user: str
    groups: list[int]
    volumes: list[str]
    data_dir: Optional[str]
    recreate: bool


class _SoftwareExtras(TypedDict, total=False):
    """The node record of an earlier release may lack these."""

    python: str
    cuda: Optional[str]
    has_cuda: bool  # torch can use CUDA with this host's driver.
    packages: str  # Its Python's, as `name==version` with spaces between.
    architectures: list[str]  # The GPUs that torch was built for, such as sm_86.


class Software(_SoftwareExtras):
    """What a worker finds when it imports torch."""

    torch: str
    nccl: Optional[str]
    visible_gpus: int


class _RecordExtras(Software, total=False):
    mounts: list[str]


class NodeRecord(_RecordExtras):
    """What a host's container was made from, and what is in it."""

    container: str
    image: str
    image_digest: str
    recipe: str  # Digest of the base image and of all that is layered on it.
    architecture: str
    user: str
    data_dir: str
    gpus: int
    writable_mounts: list[str]
    memlock: bool


class NodeOutcome(TypedDict):
    """What the node module returns."""

    changed: bool
    changes: list[str]
    notices: list[str]


class PortForward(TypedDict):
    """A Unix socket on a host, for the SSH user alone, that leads to a port in its node."""

    path: str
    python: str  # The host's.
    is_answered: bool  # Whether anything listens on the port yet.


class Login(TypedDict):
    """What workers share with the SSH user's own sessions on the host."""

    groups: list[int]
    proxies: dict[str, str]  # Environment variables, which may hold a password.


NODE_RECORD = Format(NodeRecord)
SPEC = Format(NodeSpec)
LOGIN = Format(Login)


def gpus_flag(count: int, devices: Optional[list[str]]) -> Optional[str]:
    """Docker reads the value as CSV, so a list of devices needs the quotes."""
    if devices:
        return f'"device={",".join(devices)}"'
    return {-1: "all", 0: None}.get(count, str(count))


def entry_to(mesh_name: str, script: Optional[Path], *, terminal: bool = False) -> list[str]:
    """The words that run a command in a node as root. Only a pod has the script."""
    if script:
        return ["env", "--ignore-environment", *["TERM=xterm"] * terminal, "/bin/sh", str(script)]
    return ["docker", "exec", "-it" if terminal else "-i", mesh_name]
