"""Asks OpenSSH where a name leads, as an inventory's host may be an alias in its configuration."""

from __future__ import annotations

import re
import shlex
import subprocess
from collections.abc import Sequence
from ipaddress import ip_address

from ..module_utils.state import WiretrainError


def destination(host: str, arguments: Sequence[str]) -> str:
    try:
        return str(ip_address(host))
    except ValueError:
        pass
    try:
        command = ["ssh", "-G", *(word for text in arguments for word in shlex.split(text)), "--", host]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30, check=False
        )
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise WiretrainError(f"cannot ask ssh where {host} leads: {error}") from error
    found = re.search(r"^hostname (.+)$", done.stdout, re.M)
    if found is None:
        raise WiretrainError(f"ssh cannot tell where {host} leads: {done.stderr.strip()}")
    return found[1]
