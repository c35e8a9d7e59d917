"""The node's own Docker network."""

from __future__ import annotations

import re
from collections.abc import Iterable
from ipaddress import IPv4Network, ip_network
from itertools import chain

from ..commands import CommandError, run
from ..contract.errors import WiretrainError
from ..contract.files import digest_of
from . import engine, machine

MTU_OPTION = "com.docker.network.driver.mtu"
POOLS_USED_UP = re.compile("address pools have been fully subnetted|non-overlapping IPv4 address pool")
# For where Docker's own pools will not do. The first is reserved for benchmarks, so few networks route it.
SPARE_POOLS = ("198.18.0.0/15", "10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16")


def create(name: str, *, mesh_name: str, mtu: int, ipv6: bool, keep_clear: list[str]) -> None:
    """Docker chooses the subnet, as the host's owner has set it up to, unless its choice cannot work."""
    command = ["docker", "network", "create", f"--opt={MTU_OPTION}={mtu}"]
    command.append(f"--label={engine.MESH_LABEL}={mesh_name}")
    if ipv6:  # Before version 27, Docker has no range of its own to take one from.
        digest = digest_of(name)
        command += ["--ipv6", f"--subnet=fd77:{digest[:4]}:{digest[4:8]}::/64"]
    # Docker 28 and later heed only the routes without a gateway.
    taken = [IPv4Network(network) for network in (*keep_clear, *machine.routes())]
    try:
        run(*command, name)
    except CommandError as error:
        if not POOLS_USED_UP.search(str(error)):
            raise
    else:
        subnets = [ip_network(pool["Subnet"]) for pool in engine.inspect("network", name)["IPAM"]["Config"]]
        if not any(subnet.overlaps(network) for subnet in subnets for network in taken):
            return
        remove(name)
    run(*command, f"--subnet={free_subnet(taken)}", name)


def remove(name: str) -> None:
    run("docker", "network", "rm", name)


def free_subnet(taken: Iterable[IPv4Network]) -> IPv4Network:
    """From the top of a pool, as people number their networks from the bottom."""
    taken = list(taken)
    for pool in map(IPv4Network, SPARE_POOLS):
        free = [pool]
        for network in taken:
            free = list(chain.from_iterable(_without(part, network) for part in free))
        if roomy := [part for part in free if part.prefixlen <= 28]:
            return IPv4Network((int(max(roomy).broadcast_address) - 15, 28))
    raise WiretrainError("its routes cover all private ranges, and leave none for the node. Narrow one.")


def _without(whole: IPv4Network, part: IPv4Network) -> Iterable[IPv4Network]:
    if not whole.overlaps(part):
        return [whole]
    return [] if whole.subnet_of(part) else whole.address_exclude(part)
