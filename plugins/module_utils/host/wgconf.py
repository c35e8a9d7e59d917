"""A host's view of the member table as a wg-quick file, for people and their tools.

The supervisor reads only members.json. Supervisors up to release 0.3.0 read this file as well.
"""

from __future__ import annotations

from ..contract.mesh import KEEPALIVE_SECONDS, Membership, own_interface, own_member, peers_of, tunnel_part_of
from ..contract.state import NODE_STATE


def render(membership: Membership) -> str:
    """The file names the key's path instead of holding the key, so it is safe to show in a diff."""
    lines = [
        "# Written by wiretrain from members.json. The next run undoes any edit.",
        "[Interface]",
        f"Address = {own_interface(membership)}",
        f"ListenPort = {own_member(membership)['port']}",
        f"MTU = {membership['table']['mtu']}",
        f"PostUp = wg set %i private-key {NODE_STATE.key}",
    ]
    for _, peer in sorted(peers_of(tunnel_part_of(membership)).items()):
        lines += ["", "[Peer]", f"PublicKey = {peer['public_key']}", f"AllowedIPs = {peer['address']}/32"]
        if peer["endpoint"]:
            lines.append(f"Endpoint = {peer['endpoint']}")
        lines.append(f"PersistentKeepalive = {KEEPALIVE_SECONDS}")
    return "\n".join(lines) + "\n"
