"""The node's system tools, which run as root and so must not come from the image's own PATH."""

from __future__ import annotations

from ansible_collections.wiretrain.fleet.plugins.module_utils import commands

ENVIRONMENT = {
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
    # wg would otherwise retry a name that does not resolve for minutes.
    "WG_ENDPOINT_RESOLUTION_RETRIES": "0",
}


def run(*argv: str, stdin: str = "") -> str:
    return commands.run(*argv, stdin=stdin, env=ENVIRONMENT)


def succeeds(*argv: str) -> bool:
    return commands.succeeds(*argv, env=ENVIRONMENT)
