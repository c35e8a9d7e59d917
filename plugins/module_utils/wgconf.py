"""One node's view of the member table, as a wg-quick file. The supervisor shares this file."""

from __future__ import annotations

from dataclasses import dataclass
from ipaddress import ip_network

from .formats import Table

# Below the 30 s after which many NATs and stateful firewalls forget a UDP flow.
KEEPALIVE_SECONDS = 25


@dataclass(frozen=True)
class Peer:
    public_key: str
    allowed_ips: str
    endpoint: str | None


@dataclass(frozen=True)
class Config:
    address: str  # With the subnet's prefix length.
    port: int
    mtu: int
    peers: tuple[Peer, ...]


def config_of(table: Table, host: str) -> Config:
    own = table["members"][host]
    return Config(
        address=f"{own['address']}/{ip_network(table['subnet']).prefixlen}",
        port=own["port"],
        mtu=table["mtu"],
        peers=tuple(
            Peer(member["public_key"], f"{member['address']}/32", member["endpoint"])
            for name, member in sorted(table["members"].items())
            if name != host and member["public_key"]
        ),
    )


def render(config: Config, *, key_file: str) -> str:
    """The file names the key's path instead of holding the key, so it is safe to show in a diff."""
    lines = [
        "# Written by wiretrain from members.json. The next run undoes any edit.",
        "[Interface]",
        f"Address = {config.address}",
        f"ListenPort = {config.port}",
        f"MTU = {config.mtu}",
        f"PostUp = wg set %i private-key {key_file}",
    ]
    for peer in config.peers:
        lines += ["", "[Peer]", f"PublicKey = {peer.public_key}", f"AllowedIPs = {peer.allowed_ips}"]
        if peer.endpoint:
            lines.append(f"Endpoint = {peer.endpoint}")
        lines.append(f"PersistentKeepalive = {KEEPALIVE_SECONDS}")
    return "\n".join(lines) + "\n"


def parse(text: str) -> Config:
    """Read back what render() wrote."""
    interface, *peers = (
        dict(line.split(" = ", 1) for line in section.splitlines() if " = " in line)
        for section in text.split("[Peer]")
    )
    return Config(
        address=interface["Address"],
        port=int(interface["ListenPort"]),
        mtu=int(interface["MTU"]),
        peers=tuple(Peer(peer["PublicKey"], peer["AllowedIPs"], peer.get("Endpoint")) for peer in peers),
    )
