"""Looks at the node's TCP sockets."""

from __future__ import annotations

from pathlib import Path

ALIVE = ("01", "0A")  # Established, or listening.


def has_socket(port: int) -> bool:
    """Whether a live one has this port at either end."""
    tables = Path("/proc/net").glob("tcp*")
    rows = (line.split() for table in tables for line in table.read_text().splitlines()[1:])
    return any(row[3] in ALIVE and f":{port:04X}" in (row[1][-5:], row[2][-5:]) for row in rows)
