"""A launch, the order that hands it to a node, and the record of how far it has come."""

import time
from collections.abc import Iterable
from typing import Literal, Optional, TypedDict, Union, cast

from .activity import Pace
from .documents import Format
from .errors import listed
from .reasons import Reason

# A node never reports `unknown`. Its host does, when the node is not running.
JobState = Literal["starting", "running", "restarting", "succeeded", "failed", "stopped", "unknown"]
FINAL_STATES = ("succeeded", "failed", "stopped")
RUN_MARK = "@"  # In a run's id, between the job's name and the run's first launch. No name can hold it.


class Participant(TypedDict):
    address: str
    alias: str  # What torchrun advertises: the address, or a name that sorts in rank order.
    node_rank: Optional[int]  # None on the coordinator.
    first_rank: int
    procs: int


class CheckpointSource(TypedDict):
    """Where a launch finds a newer checkpoint than its own nodes hold."""

    host: str
    address: Optional[str]  # Of a member that takes no part. None: the controller has sent it to `host`.


class IslandTerms(TypedDict):
    every: Optional[int]  # Steps of the fastest island in a round. None: auto.
    bits: int
    lead: Optional[str]  # The island that gave the last launch's result.


class Ownership(TypedDict, total=False):
    """Release 0.4.0 stored none of these. Its launches of one name form one run, whose id is that name."""

    run: str
    folder: str  # `machine:path`, from which it was launched.
    summary: str  # The start of its command line.


class _LaunchExtras(Ownership, total=False):
    resume: str  # job_resume.
    knows_name: bool  # Its folder has launched under this name before, and so means only its own runs.
    datasets: dict[str, str]  # The version of each that the job sees.
    remarks: list[str]  # The controller's, which go into each node's record.
    checkpoint_from: CheckpointSource
    shell: str  # job_command, which runs in place of torchrun. `command` then holds its arguments.
    notify: str
    diloco: bool  # The workers get its settings in their environment.
    stall_timeout: int
    islands: IslandTerms
    apart: bool  # Other jobs may run on the mesh, so only this one's nodes may connect to its workers.


class Launch(_LaunchExtras):
    """One launch of a job, the same on every node."""

    id: str
    number: int
    name: str
    identity: str
    terms: str  # Digest of the other settings that all nodes must share.
    follows_success: bool  # The last launch of its run succeeded.
    code: str  # Digest of the manifest of job_src.
    command: list[str]  # Python's arguments.
    setup: Optional[str]
    leader: str
    nodes: dict[str, Participant]  # All nodes that may take part, with the ranks that they have if all do.
    rendezvous: str
    rdzv_endpoint: Optional[str]  # The user's own etcd or file.
    rdzv_conf: dict[str, str]
    store_port: int
    torchrun_args: list[str]
    min_nodes: Optional[int]  # None: all.
    max_restarts: int
    recovery_timeout: int
    checkpoint_dir: Optional[str]
    resume_args: list[str]
    timeout: Optional[int]
    join_timeout: int
    peer_timeout: int
    stop_grace: int
    log_limit: int
    started_by: str
    commit: Optional[str]


class OrderExtras(TypedDict, total=False):
    gpus: list[str]  # How messages name each of the node's GPUs, in the order of their PCI addresses.
    recipe: str  # Of the node's image.


class Order(OrderExtras):
    """A launch, with the settings of one node."""

    launch: Launch
    host: str
    user: str
    issued: str  # Differs each time that the launch is handed out.
    env: dict[str, str]


class Explained(TypedDict, total=False):
    reason: Reason


class _FailureExtras(Explained, total=False):
    missed: str  # Says which file the script has missed, and which earlier run has it.


class Failure(_FailureExtras):
    host: str
    rank: Optional[int]
    message: str
    output: str


class Restart(TypedDict):
    attempt: int  # The attempt that follows the restart.
    at: float
    cause: str
    members: list[str]  # That attempt's trainers in rank order, once it has begun.


class Island(TypedDict):
    state: str
    steps: int  # Of its script.
    steps_per_second: Optional[float]
    share: float  # Of all the work in the shared weights.
    last_round: Optional[int]  # To which it has contributed.
    dropped: int  # Its updates that were dropped as outliers.


class Term(TypedDict):
    """One leader's time in charge of a launch. The leader that the launch names has term 0."""

    term: int
    leader: str
    address: str


class _ProgressExtras(Explained, total=False):
    office: Term  # From term 1 on.
    revision: int  # Rises with each change that a majority must store before it takes effect.
    voters: list[list[str]]  # While the voters change there are two lists, and a majority must be of both.
    outcome: Literal["succeeded"]  # Proposed by the leader. It becomes the state once a majority has it.
    stall: Failure  # While the attempt makes no progress. Its output is the stack of the rank that it names.
    left_out: dict[str, str]  # The hosts that have caused repeated failures, each with its last.
    lives: dict[str, int]  # Each island's incarnation: the attempt in which it was last started.
    islands: dict[str, Island]  # At the end, and in the leader's status.
    result: str  # At the end: the island whose output and checkpoint are the job's.


class Progress(_ProgressExtras):
    """What the leader decides, and every node stores."""

    state: JobState
    attempt: int  # 0 until the nodes are ready.
    nodes: dict[str, Participant]  # The members of that attempt.
    detail: str
    failure: Optional[Failure]
    restarts: list[Restart]
    restarts_left: int


class Named(Ownership):
    """How a launch is told from others, whether it is queued or has begun."""

    name: str
    launch: str
    started_by: str


class _RecordExtras(Named, total=False):
    vote: Term  # The last candidate for whom this node has voted.
    pace: Pace  # Of this node's slowest worker in its last attempt, once the launch has ended.
    start: str  # Says what this node has resumed from.
    notes: list[str]  # What the user may not expect, such as that job_compression did nothing.


class JobRecord(Progress, _RecordExtras):
    """How far a launch has come, as one node knows it."""

    number: int
    identity: str
    terms: str
    issued: str
    hosts: list[str]
    leader: str
    warning: Optional[str]
    commit: Optional[str]
    started_at: float
    ended_at: Optional[float]


class _StopExtras(TypedDict, total=False):
    code: Reason  # Without it, `requested`.


class StopRequest(_StopExtras):
    launch: str
    reason: str  # The sentence that becomes the record's detail.


class Secrets(TypedDict):
    secrets: dict[str, str]


LAUNCH = Format(Launch, mode=0o644)
ORDER = Format(Order)
JOB_RECORD = Format(JobRecord, mode=0o644)
STOP_REQUEST = Format(StopRequest)
SECRETS = Format(Secrets)


def blame(host: str, reason: Reason, message: str) -> Failure:
    return Failure(host=host, rank=None, reason=reason, message=message, output="")


def describe(failure: Failure) -> str:
    return f"{failure['host']}: {failure['message']}"


def is_active(job: Optional[JobRecord]) -> bool:
    return job is not None and job["state"] not in (*FINAL_STATES, "unknown")


def term_of(job: Optional[Progress]) -> int:
    """Of two accounts of one launch, the one with the higher term counts."""
    return job["office"]["term"] if job and "office" in job else 0


def each_launch(records: Iterable[tuple[str, Optional[JobRecord]]]) -> list[JobRecord]:
    """Of the hosts' records of each launch, the most authoritative."""

    def trust(item: tuple[str, JobRecord]) -> tuple[bool, bool, int, bool, bool]:
        host, job = item
        is_agreed = job["state"] == job.get("outcome")  # A majority has stored it, so no later leader counts.
        return (
            job["state"] != "unknown",
            is_agreed,
            term_of(job),
            host == job["leader"],
            job["state"] in FINAL_STATES,
        )

    known = [(host, job) for host, job in records if job]
    return list({job["launch"]: job for _, job in sorted(known, key=trust)}.values())


def ownership_of(launch: Ownership) -> Ownership:
    return cast(Ownership, {key: value for key, value in launch.items() if key in Ownership.__annotations__})


def new_run(launch: Launch) -> str:
    return f"{launch['name']}{RUN_MARK}{launch['id']}"


def run_of(launch: Union[Launch, JobRecord]) -> str:
    return launch.get("run", launch["name"])


def name_of(run: str) -> str:
    return run.partition(RUN_MARK)[0]


def describe_job(job: Named) -> str:
    return f"the job '{job['name']}' (launch {job['launch']}, by {job['started_by']})"


def describe_restart(restart: Restart) -> str:
    at = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(restart["at"]))
    members = f" on {listed(restart['members'])}" if restart["members"] else ""
    return f"Restart at {at}, for attempt {restart['attempt']}{members}. Cause: {restart['cause']}"


def describe_left_out(job: Progress) -> list[str]:
    left_out = job.get("left_out", {})
    return [f"Left out after repeated failures: {host}. Its last: {why}" for host, why in left_out.items()]
