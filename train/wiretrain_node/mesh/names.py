"""The members' names in /etc/hosts."""

from __future__ import annotations

from pathlib import Path

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import Table
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.world import Nodes

MARK = "# wiretrain"


def entries(table: Table, nodes: Nodes) -> list[str]:
    aliases = {node["address"]: node["alias"] for node in nodes.values()}
    lines = []
    for member in table["members"].values():
        address = member["address"]
        alias = aliases.get(address, address)
        names = member["hostname"] if alias == address else f"{member['hostname']} {alias}"
        # torch's store looks up each client by its IPv6-mapped address, and waits for DNS if it must.
        lines += [f"{address} {names} {MARK}", f"::ffff:{address} {names} {MARK}"]
    return lines


def publish(table: Table, nodes: Nodes, path: Path = Path("/etc/hosts")) -> None:
    """Write in place, as the file is a mount. Docker's line for this node's own name leads to eth0."""
    ours = {member["hostname"] for member in table["members"].values()}
    with path.open("r+") as stream:
        old = stream.read()
        kept = [
            line for line in old.splitlines() if not line.endswith(MARK) and ours.isdisjoint(line.split())
        ]
        new = "\n".join([*kept, *entries(table, nodes)]) + "\n"
        if new != old:
            stream.seek(0)
            stream.write(new)
            stream.truncate()
