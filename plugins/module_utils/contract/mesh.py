"""The member table, and what a node knows of its tunnel."""

from ipaddress import IPv4Interface
from typing import Literal, Optional, TypedDict

from .documents import Format

INTERFACE = "wg0"
WIREGUARD_OVERHEAD = 80  # Over IPv6, the larger case.
# Below the 30 s after which many NATs and stateful firewalls forget a UDP flow.
KEEPALIVE_SECONDS = 25

KeyKind = Literal["ssh", "wireguard"]
PathKind = Literal["direct", "lan", "punched", "relayed", "ssh", "none"]


class _SshKeys(TypedDict, total=False):
    ssh_keys: list[str]  # Once the mesh has had a pod: its own, and the next during a rotation.
    host_keys: list[str]  # Of a pod's sshd. Only a pod has these.


class Member(_SshKeys):
    address: str
    # WireGuard's, or on a pod the 32 bytes of its SSH key. None reserves the address for a host that no run
    # has reached yet.
    public_key: Optional[str]
    next_public_key: Optional[str]  # Staged by a key rotation.
    endpoint: Optional[str]  # Of its WireGuard, or of a pod's sshd.
    endpoint_is_given: bool  # True if mesh_endpoint set it. Otherwise it is the address that SSH uses.
    local_addresses: list[str]  # The host's own, with prefix lengths.
    relay: Optional[bool]  # None: auto.
    port: int
    uplink_mtu: Optional[int]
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


class Keys(TypedDict):
    """The public halves of a host's keys."""

    public_key: Optional[str]
    next_public_key: Optional[str]
    ssh_keys: list[str]


class Tuning(TypedDict):
    """The settings that the supervisor applies to the tunnel."""

    congestion_control: str
    batch: bool


class _SshStatus(TypedDict, total=False):
    error: str  # Why this node's ssh has last failed to connect to the peer.


class PeerStatus(_SshStatus):
    """How one node gets to another."""

    path: PathKind
    relay: Optional[str]
    endpoint: Optional[str]
    mtu: int
    path_mtu: Optional[int]  # As measured.
    heard_age_s: Optional[int]  # Since anything came straight from the peer.
    handshake_age_s: Optional[int]
    received_bytes: int
    sent_bytes: int


class TunnelStatus(TypedDict):
    implementation: Optional[str]  # kernel or wireguard-go, and on a pod ssh
    error: Optional[str]
    ipv6: bool
    peers: dict[str, PeerStatus]


class Sighting(TypedDict):
    """What a third node knows of a peer that it reaches directly."""

    endpoint: Optional[str]
    mtu: int


class Pulse(TypedDict, total=False):
    """A datagram between supervisors: a ping, or the pong that echoes it."""

    ping: float  # The sender's clock.
    sees: PathKind  # The kind of path that the sender takes this to be.
    pong: float
    reassembled: int  # In the answer to an MTU probe: packets that were ever put together from fragments.


MEMBERSHIP = Format(Membership)
TUNING = Format(Tuning, mode=0o644)


def own_member(membership: Membership) -> Member:
    return membership["table"]["members"][membership["host"]]


def own_interface(membership: Membership) -> IPv4Interface:
    """The host's mesh address, with the subnet's prefix length."""
    prefix = membership["table"]["subnet"].partition("/")[2]
    return IPv4Interface(f"{own_member(membership)['address']}/{prefix}")


def peers_of(membership: Membership) -> dict[str, Member]:
    """The other members that have a key."""
    members = membership["table"]["members"]
    return {name: m for name, m in members.items() if name != membership["host"] and m["public_key"]}


def is_pod(member: Member) -> bool:
    return "host_keys" in member


def ssh_peers_of(membership: Membership) -> dict[str, Member]:
    """SSH carries the streams of a pair that has a pod in it."""
    on_pod = is_pod(own_member(membership))
    return {name: peer for name, peer in peers_of(membership).items() if on_pod or is_pod(peer)}


def tunnel_part_of(membership: Membership) -> Membership:
    """With only the members that WireGuard joins to this one."""
    table, others = membership["table"], ssh_peers_of(membership)
    members = {name: member for name, member in table["members"].items() if name not in others}
    return {**membership, "table": {**table, "members": members}}
