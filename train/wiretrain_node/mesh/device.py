"""The wg0 device: creating it, and keeping its address, MTU and routes."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from ipaddress import IPv4Interface
from typing import Any

from ansible_collections.wiretrain.fleet.plugins.module_utils.commands import CommandError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import INTERFACE
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_STATE

from . import endpoints, system

PULSE_SEGMENT_BYTES = 536  # The smallest, as TCP between pulse addresses has no route with a measured MTU.
METRIC_WORDS = {"mtu": "mtu", "congestion": "congctl"}  # As `ip` prints them, and as it takes them.

Metrics = dict[str, object]


def ensure(interface: IPv4Interface, *, mtu: int, batch: bool = False) -> str:
    """Return which WireGuard carries the device: `kernel` or `wireguard-go`."""
    link = _inspect()
    if link is None:
        _create(batch)
        link = _inspect()
    addresses = {f"{a['local']}/{a['prefixlen']}" for a in link["addr_info"] if a["family"] == "inet"}
    for address in addresses - {str(interface)}:
        system.run("ip", "address", "del", address, "dev", INTERFACE)
    if addresses != {str(interface)}:
        system.run("ip", "address", "replace", str(interface), "dev", INTERFACE)
    if link["mtu"] != mtu or "UP" not in link["flags"]:
        system.run("ip", "link", "set", INTERFACE, "mtu", str(mtu), "up")
    return "kernel" if link["linkinfo"]["info_kind"] == "wireguard" else "wireguard-go"


def ensure_routes(interface: IPv4Interface, wanted: Mapping[str, Metrics]) -> None:
    """A peer with metrics gets a route of its own."""
    listing = json.loads(system.run("ip", "-json", "route", "show", "dev", INTERFACE))
    routes = {route["dst"]: route for route in listing if route.get("protocol") != "kernel"}
    own, lines = endpoints.pulse_address(str(interface.ip)), []
    if routes.pop(str(endpoints.PULSE_SUBNET), {}).get("prefsrc") != own:
        # Not on wg0, where Gloo and NCCL might take it for the node's address.
        lines.append(f"address replace {own}/32 dev lo")
        lines.append(
            f"route replace {endpoints.PULSE_SUBNET} dev {INTERFACE} src {own} advmss {PULSE_SEGMENT_BYTES}"
        )
    own_routes = {address: metrics for address, metrics in wanted.items() if metrics}
    lines += [f"route del {address} dev {INTERFACE}" for address in routes.keys() - own_routes.keys()]
    for address, metrics in own_routes.items():
        if routes.get(address, {}).get("metrics") != [metrics]:
            words = " ".join(f"{METRIC_WORDS[key]} {value}" for key, value in metrics.items())
            lines.append(f"route replace {address} dev {INTERFACE} {words}")
    if lines:
        system.run("ip", "-batch", "-", stdin="\n".join(lines) + "\n")


def _inspect() -> Any:
    try:
        return json.loads(system.run("ip", "-json", "-details", "address", "show", "dev", INTERFACE))[0]
    except CommandError:
        return None


def _create(batch: bool) -> None:
    if system.succeeds("ip", "link", "add", INTERFACE, "type", "wireguard"):
        return
    # Some of Debian's packages install wireguard-go as `wireguard`.
    names = (str(NODE_STATE.wireguard_go), "wireguard-go", "wireguard")
    found = (shutil.which(name, path=system.ENVIRONMENT["PATH"]) for name in names)
    # The fetched wireguard-go may need a newer libc than the image has.
    program = next((path for path in found if path and system.succeeds(path, "--version")), None)
    if program is None:
        raise WiretrainError(
            "the host's kernel has no WireGuard and the node has no wireguard-go that runs. "
            "Load the wireguard module on the host, or set node_wireguard_go."
        )
    # wireguard-go's threads pass packets to each other. Under SCHED_BATCH, one that wakes does not preempt
    # the one that woke it. The program inherits the policy from this thread.
    os.sched_setscheduler(0, os.SCHED_BATCH if batch else os.SCHED_OTHER, os.sched_param(0))
    try:  # It leaves a daemon behind, which would hold a pipe open for ever.
        status = subprocess.call(
            [program, INTERFACE], stdout=subprocess.DEVNULL, env=system.ENVIRONMENT, timeout=30
        )
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    if status:
        raise WiretrainError(f"wireguard-go exited with {status}. Check that the host has /dev/net/tun.")
