"""Where a peer might be found, and what kind of path an endpoint stands for."""

from __future__ import annotations

import socket
from collections.abc import Collection, Iterable
from ipaddress import ip_address, ip_interface
from pathlib import Path

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import Member, PathKind


def join(address: str, port: int | str) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def split(endpoint: str) -> tuple[str, str]:
    address, _, port = endpoint.rpartition(":")
    return address.strip("[]"), port


def candidates(
    own: Member, peer: Member, *, resolved: Iterable[str], observed: Iterable[str], ipv6: bool
) -> list[str]:
    """The likeliest first. A wrong one costs only time: no other machine can answer the handshake."""
    near = _on_same_subnet(own, peer)
    first = [*resolved, *near] if peer["endpoint_is_given"] else [*near, *resolved]
    ours = _local_endpoints({**own, "port": peer["port"]})
    ordered = dict.fromkeys([*first, *observed, *_local_endpoints(peer)])
    return [found for found in ordered if found not in ours and (ipv6 or not found.startswith("["))]


def kind(own: Member, peer: Member, endpoint: str | None, *, resolved: Collection[str]) -> PathKind:
    if endpoint in resolved:
        return "direct"
    if endpoint in _on_same_subnet(own, peer):
        return "lan"
    return "direct" if endpoint in _local_endpoints(peer) else "punched"


def resolve(endpoint: str, *, numeric: bool = False) -> list[str]:
    """With `numeric`, it never waits for DNS, and a name gives nothing."""
    name, port = split(endpoint)
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_DGRAM, flags=socket.AI_NUMERICHOST * numeric)
    except (OSError, UnicodeError):
        return []
    return [join(str(entry[4][0]), port) for entry in found]


def node_has_ipv6() -> bool:
    table = Path("/proc/net/if_inet6")
    return table.exists() and any(line.split()[3] == "00" for line in table.read_text().splitlines())


def _local_endpoints(member: Member) -> list[str]:
    return [join(text.partition("/")[0], member["port"]) for text in member["local_addresses"]]


def _on_same_subnet(own: Member, peer: Member) -> list[str]:
    subnets = [ip_interface(text).network for text in own["local_addresses"]]
    return [
        endpoint
        for endpoint in _local_endpoints(peer)
        if any(ip_address(split(endpoint)[0]) in subnet for subnet in subnets)
    ]
