"""Sends the packets for some endpoints from a spare address on the node's bridge.

When a peer has dialled first, the host's NAT remembers the address that it dialled, and puts that on all
replies. If the host's address then changes, each new try keeps the stale entry alive, and the node cannot
delete it. Packets from another address of the node get a new entry.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from ipaddress import ip_address, ip_interface

from . import endpoints, system

PROTOCOL = "77"  # Marks the routes as ours.


def ensure(targets: Collection[str]) -> None:
    addresses = {ip_address(endpoints.split(target)[0]) for target in targets}
    for version in (4, 6):
        _ensure(("ip", f"-{version}"), {str(address) for address in addresses if address.version == version})


def _ensure(ip: tuple[str, str], wanted: set[str]) -> None:
    routes = json.loads(system.run(*ip, "-json", "route", "show") or "[]")
    present = {route["dst"] for route in routes if route.get("protocol") == PROTOCOL}
    lines = [f"route del {address} proto {PROTOCOL}" for address in present - wanted]
    default = next((route for route in routes if route["dst"] == "default" and "gateway" in route), None)
    if default and wanted - present:
        device = default["dev"]
        (link,) = json.loads(system.run(*ip, "-json", "address", "show", "dev", device, "scope", "global"))
        own = next(entry for entry in link["addr_info"] if entry)
        network = ip_interface(f"{own['local']}/{own['prefixlen']}").network
        spare, at_once = network[-2], " nodad" * (network.version == 6)
        # Deprecated, so that nothing else is sent from it.
        lines.append(f"address replace {spare}/{network.prefixlen} dev {device} preferred_lft 0{at_once}")
        way = f"via {default['gateway']} dev {device} src {spare} proto {PROTOCOL}"
        lines += [f"route replace {address} {way}" for address in wanted - present]
    if lines:
        system.run(*ip, "-batch", "-", stdin="\n".join(lines) + "\n")
