"""The wg0 device: creating it, and keeping its address, MTU and routes."""

from __future__ import annotations

import json
import shutil
import subprocess
from collections.abc import Mapping
from typing import Any

from . import pulse, system
from .commands import CommandError
from .formats import INTERFACE
from .state import WiretrainError
from .wgconf import Config

PULSE_SEGMENT_BYTES = 536  # Nothing measures the paths for TCP between pulse addresses.


def ensure(config: Config, *, mtu: int) -> str:
    """Return which WireGuard carries the device: `kernel` or `wireguard-go`."""
    link = _inspect()
    if link is None:
        _create()
        link = _inspect()
    addresses = {f"{a['local']}/{a['prefixlen']}" for a in link["addr_info"] if a["family"] == "inet"}
    for address in addresses - {config.address}:
        system.run("ip", "address", "del", address, "dev", INTERFACE)
    if addresses != {config.address}:
        system.run("ip", "address", "replace", config.address, "dev", INTERFACE)
    if link["mtu"] != mtu or "UP" not in link["flags"]:
        system.run("ip", "link", "set", INTERFACE, "mtu", str(mtu), "up")
    return "kernel" if link["linkinfo"]["info_kind"] == "wireguard" else "wireguard-go"


def ensure_routes(config: Config, narrow: Mapping[str, int]) -> None:
    """`narrow` holds the MTU of each peer whose path cannot carry the device's."""
    listing = json.loads(system.run("ip", "-json", "route", "show", "dev", INTERFACE))
    routes = {route["dst"]: route for route in listing if route.get("protocol") != "kernel"}
    own, lines = pulse.address_of(config.address.partition("/")[0]), []
    if routes.pop(str(pulse.PULSE_SUBNET), {}).get("prefsrc") != own:
        # Not on wg0, where Gloo and NCCL might take it for the node's address.
        lines.append(f"address replace {own}/32 dev lo")
        lines.append(
            f"route replace {pulse.PULSE_SUBNET} dev {INTERFACE} src {own} advmss {PULSE_SEGMENT_BYTES}"
        )
    lines += [f"route del {address} dev {INTERFACE}" for address in routes.keys() - narrow.keys()]
    lines += [
        f"route replace {address} dev {INTERFACE} mtu {mtu}"
        for address, mtu in narrow.items()
        if routes.get(address, {}).get("metrics") != [{"mtu": mtu}]
    ]
    if lines:
        system.run("ip", "-batch", "-", stdin="\n".join(lines) + "\n")


def _inspect() -> Any:
    try:
        return json.loads(system.run("ip", "-json", "-details", "address", "show", "dev", INTERFACE))[0]
    except CommandError:
        return None


def _create() -> None:
    if system.succeeds("ip", "link", "add", INTERFACE, "type", "wireguard"):
        return
    # Debian 12 installs wireguard-go under the second name.
    found = (shutil.which(name, path=system.ENVIRONMENT["PATH"]) for name in ("wireguard-go", "wireguard"))
    program = next(filter(None, found), None)
    if program is None:
        raise WiretrainError(
            "the host's kernel has no WireGuard and the image's repositories have no wireguard-go. "
            "Load the wireguard module on the host, or add /usr/bin/wireguard-go to node_image."
        )
    # It leaves a daemon behind, which would hold a pipe open for ever.
    status = subprocess.call(
        [program, INTERFACE], stdout=subprocess.DEVNULL, env=system.ENVIRONMENT, timeout=30
    )
    if status:
        raise WiretrainError(f"wireguard-go exited with {status}. Check that the host has /dev/net/tun.")
