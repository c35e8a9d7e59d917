"""Where a peer might be found, and what kind of path an endpoint stands for."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from ipaddress import IPv4Address, IPv4Network, ip_address, ip_interface

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import Member, PathKind

PULSE_SUBNET = IPv4Network("240.0.0.0/8")  # Reserved, so that no network in use is shadowed.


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


def literal(endpoint: str) -> list[str]:
    """The endpoint in WireGuard's spelling, or nothing if it holds a name that must be looked up."""
    name, port = split(endpoint)
    try:
        return [join(str(ip_address(name)), port)]
    except ValueError:
        return []


def pulse_address(mesh_address: str) -> str:
    return str(PULSE_SUBNET[int(IPv4Address(mesh_address)) % PULSE_SUBNET.num_addresses])


def _local_endpoints(member: Member) -> list[str]:
    return [join(text.partition("/")[0], member["port"]) for text in member["local_addresses"]]


def _on_same_subnet(own: Member, peer: Member) -> list[str]:
    subnets = [ip_interface(text).network for text in own["local_addresses"]]
    return [
        endpoint
        for endpoint in _local_endpoints(peer)
        if any(ip_address(split(endpoint)[0]) in subnet for subnet in subnets)
    ]
