"""Asks OpenSSH where a name leads, as an inventory's host may be an alias in its configuration."""

from __future__ import annotations

import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from ipaddress import ip_address
from pathlib import Path

from ...module_utils.commands import run
from ...module_utils.contract.errors import WiretrainError

PLAIN_NAME = re.compile(r"[A-Za-z][\w.-]*", re.ASCII)
RENAMING = re.compile(r"hostname|^\s*include.*[%$]", re.I)  # `hostname` also matches CanonicalizeHostname.


def destination(host: str, arguments: Sequence[str]) -> str:
    with suppress(ValueError):
        return str(ip_address(host))
    if not may_be_alias(host, arguments):
        return host.lower()
    done = _ask(host, arguments)
    found = re.search(r"^hostname (.+)$", done.stdout, re.M)
    if found is None:
        raise WiretrainError(f"ssh cannot tell where {host} leads: {done.stderr.strip()}")
    return found[1]


def port(command: Sequence[str]) -> int:
    """The one that this ssh command would connect to."""
    return int(re.findall(r"^port (\d+)$", run(command[0], "-G", *command[1:]), re.M)[0])


def may_be_alias(host: str, arguments: Sequence[str]) -> bool:
    """It errs towards yes. A call of ssh for each of a thousand hosts would take seconds."""
    patterns = _renamed(tuple(arguments))
    return not PLAIN_NAME.fullmatch(host) or any(fnmatchcase(host.lower(), each) for each in patterns)


@cache
def _renamed(arguments: tuple[str, ...]) -> list[str]:
    """Patterns that cover every name for which the configuration has a HostName."""
    try:
        done = _ask("wiretrain.invalid", [*arguments, "-v"])
        files = re.findall(r"Reading configuration data (.*)", done.stderr)
        texts = [Path(name).read_text(errors="replace") for name in files]
    except (OSError, WiretrainError):
        return ["*"]
    if done.returncode or "debug1" not in done.stderr or any(map(RENAMING.search, arguments)):
        return ["*"]
    return [pattern for text in texts for pattern in _renamed_in(text)]


def _renamed_in(config: str) -> Iterator[str]:
    patterns = ["*"]
    for line in config.lower().splitlines():
        keyword, *words = re.findall(r"""[^\s="']+""", line) or ["#"]
        if keyword in ("host", "match"):
            patterns = words if keyword == "host" else ["*"]
        elif not keyword.startswith("#") and RENAMING.search(line):
            yield from patterns


def _ask(host: str, arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
    try:
        command = ["ssh", "-G", *(word for text in arguments for word in shlex.split(text)), "--", host]
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30, check=False
        )
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise WiretrainError(f"cannot ask ssh where {host} leads: {error}") from error
