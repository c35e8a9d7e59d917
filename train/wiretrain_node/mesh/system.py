"""The node's resolver and system tools. The tools run as root, so they never come from the image's PATH."""

from __future__ import annotations

import socket
from pathlib import Path

from ansible_collections.wiretrain.fleet.plugins.module_utils import commands

from .endpoints import join, split

ENVIRONMENT = {
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
    # wg would otherwise retry a name that does not resolve for minutes.
    "WG_ENDPOINT_RESOLUTION_RETRIES": "0",
}


def run(*argv: str, stdin: str = "") -> str:
    return commands.run(*argv, stdin=stdin, env=ENVIRONMENT)


def succeeds(*argv: str) -> bool:
    return commands.succeeds(*argv, env=ENVIRONMENT)


def resolve(endpoint: str) -> list[str]:
    name, port = split(endpoint)
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return []
    return [join(str(entry[4][0]), port) for entry in found]


def node_has_ipv6() -> bool:
    table = Path("/proc/net/if_inet6")
    return table.exists() and any(line.split()[3] == "00" for line in table.read_text().splitlines())
