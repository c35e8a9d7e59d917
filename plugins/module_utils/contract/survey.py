"""Everything that the planner needs to know about a host."""

from typing import Optional, TypedDict

from .holdings import Holding
from .jobs import JobRecord
from .mesh import Keys, Membership
from .messages import Status
from .nodes import NodeRecord


class Gpu(TypedDict):
    index: int
    uuid: str
    name: str
    driver: str
    minor: int  # The number in its device file's name.


class Folder(TypedDict):
    exists: bool
    writable: bool
    free_bytes: int


class Firewall(TypedDict):
    name: str
    open: bool


class Engine(TypedDict):
    installed: bool
    error: Optional[str]  # Why it does not answer.
    containers: list[str]  # Running, apart from this mesh's.
    port_holder: Optional[str]  # The container that publishes the mesh port.
    misses_hook: bool  # It was started before NVIDIA's hook was installed.


class Survey(Keys):
    identity: str
    distribution: str
    can_run_containers: bool
    memory_bytes: int
    login_user: Optional[str]
    routes: dict[str, str]
    uplink_mtu: int
    local_addresses: list[str]
    port_is_bound: bool
    firewall: Optional[Firewall]
    gpus: list[Gpu]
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
    unwritable_mounts: list[str]
    supervisor: Optional[Status]
    can_compress: bool  # The supervisor of release 0.1 cannot.
    holds_code: bool
    job: Optional[JobRecord]
    last_of_name: Optional[JobRecord]
    holding: Holding
    # What the members that are not in the inventory hold. None if the host was not asked, or cannot tell.
    elsewhere: Optional[dict[str, Optional[Holding]]]
    damage: list[str]  # Documents that could not be read, and count as missing.


class Facts(TypedDict, total=False):
    """What the facts module returns: one of these."""

    survey: Survey
    foreign_system: str
