"""The documents that the controller, the modules and the supervisor exchange and store."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TypedDict

FORMAT = 1  # Of stored documents.
PROTOCOL = 1  # Of messages to a supervisor.

INTERFACE = "wg0"
WIREGUARD_OVERHEAD = 80  # Over IPv6, the larger case.
FINAL_STATES = ("succeeded", "failed", "stopped")
LISTED_NAMES = 10
COMPRESSION_STARTUP = "startup/sitecustomize.py"  # In the supervisor's archive.


class Member(TypedDict):
    address: str
    public_key: str | None  # None reserves the address for a host that no run has reached yet.
    next_public_key: str | None  # Staged by a key rotation.
    endpoint: str | None
    endpoint_is_given: bool  # By mesh_endpoint. Otherwise it is where SSH leads.
    local_addresses: list[str]  # The host's own, with prefix lengths.
    relay: bool | None  # None: auto.
    port: int
    uplink_mtu: int | None
    hostname: str  # The container's.


class Table(TypedDict):
    """The member table. Every host stores the same one."""

    mesh_id: str
    revision: int
    subnet: str
    mtu: int
    mtu_is_auto: bool  # Then `mtu` holds only until a path has been measured.
    members: dict[str, Member]
    revoked: dict[str, str]  # Public key -> the host that had it.


class Membership(TypedDict):
    """A host's copy of the table, and its own name in it."""

    host: str
    table: Table


class PeerStatus(TypedDict):
    """How one node gets to another."""

    path: str  # direct, lan, punched, relayed or none
    relay: str | None
    endpoint: str | None
    mtu: int
    path_mtu: int | None  # As measured.
    heard_age_s: int | None  # Since anything came straight from the peer.
    handshake_age_s: int | None
    received_bytes: int
    sent_bytes: int


class NodeRecord(TypedDict):
    """What a host's container was made from, and what is in it."""

    container: str
    image: str
    image_digest: str
    recipe: str  # Digest of the base image and of all that is layered on it.
    architecture: str
    user: str
    data_dir: str
    gpus: int
    visible_gpus: int  # How many of them torch finds.
    writable_mounts: list[str]
    memlock: bool
    torch: str
    nccl: str | None


class Participant(TypedDict):
    address: str
    alias: str  # What torchrun advertises: the address, or a name that sorts in rank order.
    node_rank: int | None  # None on the coordinator.
    first_rank: int
    procs: int


class Launch(TypedDict):
    """One launch of a job, the same on every node."""

    id: str
    number: int
    name: str
    identity: str
    terms: str  # Digest of the other settings that all nodes must share.
    follows_success: bool  # The last launch of this name succeeded.
    code: str  # Digest of the manifest of job_src.
    command: list[str]  # Python's arguments.
    setup: str | None
    leader: str
    nodes: dict[str, Participant]  # All that may take part, seated as if all did.
    rendezvous: str
    rdzv_endpoint: str | None  # The user's own etcd or file.
    rdzv_conf: dict[str, str]
    store_port: int
    torchrun_args: list[str]
    min_nodes: int | None  # None: all.
    max_restarts: int
    recovery_timeout: int
    checkpoint_dir: str | None
    resume_args: list[str]
    timeout: int | None
    join_timeout: int
    peer_timeout: int
    stop_grace: int
    log_limit: int
    started_by: str
    commit: str | None


class Order(TypedDict):
    """A launch, with the settings of one node."""

    launch: Launch
    host: str
    user: str
    issued: str  # Differs each time that the launch is handed out.
    env: dict[str, str]


class Failure(TypedDict):
    host: str
    rank: int | None
    message: str
    output: str


class Restart(TypedDict):
    attempt: int  # The one that it leads to.
    at: float
    cause: str
    members: list[str]  # That attempt's trainers in rank order, once it has begun.


class JobRecord(TypedDict):
    """How far a launch has come, as one node knows it."""

    name: str
    launch: str
    number: int
    identity: str
    terms: str
    issued: str
    hosts: list[str]
    leader: str
    state: str
    attempt: int
    nodes: dict[str, Participant]  # Of that attempt.
    detail: str
    warning: str | None
    failure: Failure | None
    restarts: list[Restart]
    restarts_left: int
    started_by: str
    commit: str | None
    started_at: float
    ended_at: float | None


class SourceFile(TypedDict):
    """One entry in the manifest of job_src: a file's digest, a link's target, or neither for a folder."""

    digest: str | None
    link: str | None
    mode: int


def is_active(job: JobRecord | None) -> bool:
    return job is not None and job["state"] not in (*FINAL_STATES, "unknown")


def describe_restart(restart: Restart) -> str:
    at = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(restart["at"]))
    members = f" on {listed(restart['members'])}" if restart["members"] else ""
    return f"Restart at {at}, for attempt {restart['attempt']}{members}. Cause: {restart['cause']}"


def listed(names: Iterable[str]) -> str:
    """Names for a message, which must stay readable in a fleet of any size."""
    names = list(names)
    more = f" and {len(names) - LISTED_NAMES} more" if len(names) > LISTED_NAMES else ""
    return ", ".join(names[:LISTED_NAMES]) + more
