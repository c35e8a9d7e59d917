"""Everything that the planner needs to know about a host."""

from typing import Literal, Optional, TypedDict

from .datasets import Stored
from .gpus import Gpu, GpuHealth
from .holdings import Holding
from .jobs import JobRecord
from .mesh import Keys, Membership
from .messages import Status
from .nodes import NodeRecord
from .pods import Pod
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


class RunUsage(TypedDict):
    bytes: int
    unfetched: list[str]  # The first few of its results that its owner does not have.


class Usage(TypedDict):
    """What takes room on a host, in bytes."""

    runs: dict[str, RunUsage]
    datasets: dict[str, int]
    spare_dataset_bytes: int  # Of versions that no job needs, and of pushes that were given up.
    home: int
    code: int


class Work(TypedDict):
    """The jobs and datasets on a host."""

    datasets: dict[str, Stored]
    job: Optional[JobRecord]
    last_of_name: Optional[JobRecord]
    history: list[JobRecord]  # Only if it was asked for, and in brief.
    queue: list[Waiting]
    runs: list[Holding]  # Those of the job's name. With the history or the usage, all.
    own_names: list[str]  # Of the jobs that the asking folder has ever launched or queued here.
    usage: Optional[Usage]  # Only if it was asked for.


class Survey(Keys, Work):
    identity: str
    system: System
    distribution: str
    package_manager: Optional[str]
    lacks_docker_modules: bool
    can_run_containers: bool
    pod: Optional[Pod]  # If its node runs, or is to run, without Docker.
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
    # What the members that are not in the inventory hold. None if the host was not asked, or cannot tell.
    elsewhere: Optional[dict[str, Optional[list[Holding]]]]
    damage: list[str]  # Documents that could not be read, and count as missing.


class Facts(TypedDict, total=False):
    """What the facts module returns: one of these."""

    survey: Survey
    foreign_system: str
