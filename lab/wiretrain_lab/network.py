"""The lab's networks: bridges on this machine that lead nowhere else."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Network

from .cache import locked
from .commands import run
from .engine import Engine
from .errors import LabError
from .tools import require_program

# Both lie clear of the meshes (10.100.0.0/16) and of the pools of the hosts' engines (172.16.0.0/12 and
# 192.168.0.0/16). The second, reserved for benchmarks, serves machines that route all of 10.0.0.0/8.
POOLS = (IPv4Network("10.213.0.0/16"), IPv4Network("198.18.0.0/15"))

# The bridge and its ports carry the largest packets, so that each machine's own end decides.
MAX_MTU = 9000
DEFAULT_MTU = 1500
BRIDGE_LINK = "eth0"
LAN_LINK = "lan0"


@dataclass(frozen=True)
class Network:
    name: str
    subnet: IPv4Network

    def address(self, number: int) -> str:
        """The address with this last octet. Number 1 is this machine's."""
        return str(self.subnet[number])


def find_network(engine: Engine, name: str) -> Network | None:
    subnet = engine.inspect("network", name, "{{(index .IPAM.Config 0).Subnet}}")
    return Network(name, IPv4Network(subnet)) if subnet else None


def create_network(engine: Engine, name: str, label: str) -> Network:
    # Creating a network adds its route, so the next lab in line sees that its subnet is taken.
    with locked("networks"):
        subnet = free_subnet(_routes())
        options = ["--internal", f"--subnet={subnet}", f"--opt=com.docker.network.driver.mtu={MAX_MTU}"]
        engine.docker("network", "create", *options, f"--label={label}", name)
    return Network(name, subnet)


def free_subnet(routes: Iterable[IPv4Network]) -> IPv4Network:
    # Anything wider than a /8 is a default route, whole or cut up by a VPN.
    taken = [route for route in routes if route.prefixlen >= 8]
    for subnet in itertools.chain.from_iterable(pool.subnets(new_prefix=24) for pool in POOLS):
        if not any(subnet.overlaps(route) for route in taken):
            return subnet
    pools = " and ".join(map(str, POOLS))
    raise LabError(f"This machine's routes cover all of {pools}, which leaves no subnet for the lab.")


def _routes() -> list[IPv4Network]:
    listing = run([require_program("ip", "iproute2"), "-4", "-json", "route", "show", "table", "all"])
    return [IPv4Network(route["dst"]) for route in json.loads(listing.stdout) if route["dst"] != "default"]
