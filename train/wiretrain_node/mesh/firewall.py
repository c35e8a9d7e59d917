"""The node's packet filter. It names interfaces, not routes, so it holds while the tunnel is down."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import (
    INTERFACE,
    Membership,
    own_interface,
    own_member,
)

from ..transport import dial
from . import system
from .endpoints import PULSE_SUBNET


def rules(membership: Membership, *, version: int, admitted: Collection[str] | None = None) -> str:
    """With `admitted`, other members can connect only to the supervisor."""
    own = own_member(membership)
    relays = own["relay"] is not False
    subnets = f"{own_interface(membership).network},{PULSE_SUBNET}"
    connects = f"-A INPUT -i {INTERFACE} -p tcp --syn"
    apart = [
        *(f"{connects} -s {address} -j ACCEPT" for address in admitted or ()),
        f"{connects} --dport {dial.PORT} -j ACCEPT",
        f"{connects} -j DROP",
    ]
    mesh = [
        f"-A INPUT -p tcp --dport {dial.PORT} --sport {dial.FIRST_UNPRIVILEGED_PORT}:65535 -j DROP",
        *(apart if admitted is not None else []),
        f"-A INPUT -i {INTERFACE} -j ACCEPT",
        "-A INPUT -i lo -j ACCEPT",
        f"-A INPUT -s {subnets} -j DROP",
        *([f"-A FORWARD -i {INTERFACE} -o {INTERFACE} -j ACCEPT"] if relays else []),
        f"-A OUTPUT -o {INTERFACE} -j ACCEPT",
        "-A OUTPUT -o lo -j ACCEPT",
        f"-A OUTPUT -d {subnets} -j DROP",
        f"-A OUTPUT -s {subnets} -j DROP",
    ]
    # IPv6 finds its gateway with ICMP where IPv4 has ARP.
    neighbours = [f"-A INPUT -p ipv6-icmp --icmpv6-type {kind} -j ACCEPT" for kind in (135, 136)]
    return "\n".join(
        [
            "*filter",
            ":INPUT DROP [0:0]",
            ":FORWARD DROP [0:0]",
            ":OUTPUT ACCEPT [0:0]",
            *(mesh if version == 4 else ["-A INPUT -i lo -j ACCEPT", *neighbours]),
            "-A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT",
            f"-A INPUT -p udp --dport {own['port']} -j ACCEPT",
            "COMMIT\n",
        ]
    )


def apply(membership: Membership, admitted: Collection[str] | None = None) -> None:
    _restore("iptables", rules(membership, version=4, admitted=admitted))
    addresses = Path("/proc/net/if_inet6")
    if addresses.exists() and any(line.split()[-1] != "lo" for line in addresses.read_text().splitlines()):
        _restore("ip6tables", rules(membership, version=6))


def _restore(tool: str, text: str) -> None:
    # The image chooses a default back end, but the host's kernel decides which one works.
    errors = []
    for command in (f"{tool}-restore", f"{tool}-nft-restore", f"{tool}-legacy-restore"):
        try:
            system.run(command, stdin=text)
        except WiretrainError as error:
            errors.append(error)
        else:
            return
    raise WiretrainError(f"cannot set the firewall: {errors[0]}. Load nf_tables or ip_tables on the host.")
