"""What the playbooks publish, and the wiretrain command prints. Users' programs read these keys."""

from typing import Literal, Optional, TypedDict, Union

from .activity import Where
from .gpus import GpuHealth
from .jobs import JobRecord
from .mesh import PathKind, PeerStatus
from .nodes import PortForward
from .survey import System

# This environment variable names a Unix socket that takes one Notice for each connection.
LISTENER = "WIRETRAIN_EVENTS"
REDRAWS = "WIRETRAIN_REDRAWS"  # Set if the listener has a terminal.
PROJECT_FILE = "wiretrain.yml"
INVOCATION = "WIRETRAIN_INVOCATION"  # The wiretrain command sets it to an Invocation, as JSON.


class Invocation(TypedDict):
    """What the user has typed, so that a remedy can be given in the same form."""

    inventory: list[str]  # The -i options.
    options: list[str]  # Of a launch, the verb and its options. Empty if they may hold a secret.
    script: list[str]  # Of a launch, the words after the options.


class _Origin(TypedDict, total=False):
    host: str  # Of a piece of log.


class Notice(_Origin):
    """From an action to the wiretrain command, while a task runs."""

    kind: Literal["note", "warning", "log", "bars"]
    text: str


class Typed(TypedDict):
    """From the wiretrain command to the playbooks, as the variable wiretrain_typed."""

    env: dict[str, str]
    secrets: list[str]  # The names of variables in Ansible's own environment.
    folder: Optional[str]  # The default of job_src.


class PlannedNode(TypedDict):
    host: str
    address: str
    node_rank: Optional[int]
    endpoint: Optional[str]


class FleetPlan(TypedDict):
    nodes: list[PlannedNode]


class WorkerStatus(TypedDict):
    rank: int
    steps: int
    collectives: int
    steps_per_second: Optional[float]
    still_seconds: float  # Since its last step or collective.
    where: Where


class NodeStatus(TypedDict):
    host: str
    reachable: bool
    address: Optional[str]
    node_rank: Optional[int]
    public_key: Optional[str]
    running: bool
    wireguard: Optional[str]
    gpus: list[str]
    peers: dict[str, PeerStatus]
    problems: list[str]
    job: Optional[str]  # The name of the one that holds the host.
    workers: list[WorkerStatus]
    gpu_health: list[GpuHealth]


class UnknownJob(TypedDict):
    """In place of a record, when no host answers."""

    name: None
    state: Literal["unknown"]
    launch: None
    attempt: None


class JobPace(TypedDict):
    """Where a job's time goes. The three shares are the mean over its hosts."""

    name: str
    steps_per_second: float
    computing: float
    link: float
    peer: float
    straggler: Optional[str]
    advice: Optional[str]
    description: str


class QueuedJob(TypedDict):
    name: str
    launch: str
    hosts: list[str]  # That it may get.
    count: Optional[int]  # How many of them it needs, if not all.
    started_by: str
    folder: Optional[str]
    command: Optional[str]
    queued: float  # Unix time.
    detail: str


class FleetStatus(TypedDict):
    mesh: str
    job: Union[JobRecord, UnknownJob, None]
    nodes: list[NodeStatus]
    jobs: list[JobRecord]  # All that are running.
    queue: list[QueuedJob]
    paces: list[JobPace]
    remarks: dict[str, list[str]]  # The notes and warnings of those jobs, by launch.


class WorkerName(TypedDict):
    host: str
    rank: int


class StackGroup(TypedDict):
    workers: list[WorkerName]
    stack: list[str]  # `file:line function`, the outermost first.


class Stacks(TypedDict):
    jobs: list[str]  # Whose they are, in words.
    groups: list[StackGroup]


LinkReport = TypedDict(
    "LinkReport",
    {
        "from": str,
        "to": str,
        "ok": bool,
        "path": PathKind,
        "relay": Optional[str],
        "rtt_ms": Optional[float],
        "mbit_s": Optional[float],
        "mtu": Optional[int],
    },
)


class EngineReport(TypedDict):
    kind: str
    version: Optional[str]
    settings: dict[str, str]


class GpuReport(TypedDict):
    name: str
    driver: str
    capability: Optional[str]


class Controller(TypedDict):
    wiretrain: str
    supervisor: str
    ansible_core: str
    python: str
    system: str


class NodeReport(TypedDict):
    host: str
    wireguard: Optional[str]
    torch: Optional[str]
    nccl: Optional[str]
    gpus: Optional[int]
    shm_free_bytes: Optional[int]
    disk_free_bytes: int
    clock_ahead_s: Optional[float]
    system: System
    engine: EngineReport
    gpu_models: list[GpuReport]
    image: Optional[str]
    python: Optional[str]  # The node's.
    cuda: Optional[str]
    architectures: list[str]
    supervisor: Optional[str]  # The digest of its code.


class AllReduce(TypedDict):
    ok: bool
    workers: int
    seconds: Optional[float]


class Estimate(TypedDict):
    parameters: int
    seconds: float
    slowest: list[str]


class Recommendation(TypedDict):
    method: Literal["none", "bf16", "diloco", "islands"]
    reason: str


class Finding(TypedDict):
    severity: str  # error or warning
    hosts: list[str]
    message: str


class Diagnosis(TypedDict):
    ok: bool
    controller: Controller
    links: list[LinkReport]
    nodes: list[NodeReport]
    all_reduce: Optional[AllReduce]
    estimate: Optional[Estimate]
    recommendation: Optional[Recommendation]
    problems: list[Finding]


class PastJob(TypedDict):
    name: str
    launch: str
    state: str
    hosts: list[str]
    started: float  # Unix time. Of a queued job, when it was queued.
    ended: Optional[float]
    run: Optional[str]  # None while it is queued.
    started_by: str
    is_own: bool  # Whether the asking folder has launched it.
    command: Optional[str]
    remarks: list[str]


class History(TypedDict):
    jobs: list[PastJob]


class Access(TypedDict):
    """The words of the command that leads into a node."""

    ssh: list[str]
    become: str
    enter: list[str]
    enter_with_terminal: list[str]
    as_worker: list[str]
    port_forward: Optional[PortForward]


class Teardown(TypedDict):
    question: str
    confirmed: bool


class Published(TypedDict, total=False):
    wiretrain_plan: FleetPlan
    wiretrain_status: FleetStatus
    wiretrain_job: Optional[JobRecord]
    wiretrain_jobs: History
    wiretrain_stacks: Stacks
    wiretrain_doctor: Diagnosis
    wiretrain_access: dict[str, Access]  # By host.
    wiretrain_teardown: Teardown
