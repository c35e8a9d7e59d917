"""Everything that the planner needs to know about a host."""

from typing import Literal, Optional, TypedDict

from .gpus import Gpu, GpuHealth
from .holdings import Holding
from .jobs import JobRecord
from .mesh import Keys, Membership
from .messages import Status
from .nodes import NodeRecord
from .queue_entries import Waiting


class Folder(TypedDict):
    exists: bool
    writable: bool
    free_bytes: int


class Firewall(TypedDict):
    name: str
    open: bool


class Engine(TypedDict):
    kind: Literal["docker", "podman", "snap", "rootless"]
    installed: bool
    error: Optional[str]  # Why it does not answer.
    containers: list[str]  # Running, apart from this mesh's.
    port_holder: Optional[str]  # The container that publishes the mesh port.
    misses_hook: bool  # It was started before NVIDIA's hook was installed.
    has_lost_rules: bool  # The firewall rules that Docker adds when it starts have been flushed.
    version: Optional[str]
    settings: dict[str, str]  # The settings that a bug report needs.


class System(TypedDict):
    """What a bug report needs."""

    name: str
    kernel: str
    architecture: str
    python: str
    gpu_toolkit: Optional[str]


class Survey(Keys):
    identity: str
    system: System
    distribution: str
    package_manager: Optional[str]
    lacks_docker_modules: bool
    can_run_containers: bool
    memory_bytes: int
    login_user: Optional[str]
    login_groups: list[int]
    routes: dict[str, str]
    uplink_mtu: int
    local_addresses: list[str]
    port_is_bound: bool
    firewall: Optional[Firewall]
    gpus: list[Gpu]
    gpu_health: list[GpuHealth]  # Only if it was asked for.
    no_gpu_reason: Optional[str]
    has_wg: bool
    has_gpu_hook: bool
    lacks_gpu_unit: bool
    engine: Engine
    image_digest: Optional[str]
    data_dir: Folder
    volumes: dict[str, Folder]

    membership: Optional[Membership]
    config_is_intact: bool
    node: Optional[NodeRecord]
    spec_that_holds: Optional[str]  # The digest of the last spec, if asked for and nothing has drifted.
    unreadable_mounts: list[str]
    unwritable_mounts: list[str]
    supervisor: Optional[Status]
    holds_code: bool
    datasets: dict[str, str]  # The version of each, which is empty if it is not whole.
    job: Optional[JobRecord]
    last_of_name: Optional[JobRecord]
    history: list[JobRecord]  # Only if it was asked for, and without their nodes and restarts.
    queue: list[Waiting]
    holding: Holding
    # What the members that are not in the inventory hold. None if the host was not asked, or cannot tell.
    elsewhere: Optional[dict[str, Optional[Holding]]]
    damage: list[str]  # Documents that could not be read, and count as missing.


class Facts(TypedDict, total=False):
    """What the facts module returns: one of these."""

    survey: Survey
    foreign_system: str
