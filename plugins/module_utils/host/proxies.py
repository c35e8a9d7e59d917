"""Finds the HTTP proxy that a host uses. Its URL may hold a password, so it never leaves the host."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from . import engine, machine

NAMES = ("http_proxy", "https_proxy", "no_proxy")
ENVIRONMENT = Path("/etc/environment")
ENGINE_SETTINGS = Path("/etc/docker/daemon.json")
ON_LOOPBACK = re.compile(r"(\w+://)?(.*@)?(localhost|127\.[\d.]+|\[::1\])(:\d+)?/?")


def of_logins() -> dict[str, str]:
    """/etc/environment is read as well, because sudo drops these variables by default."""
    return _among({**machine.assignments(ENVIRONMENT), **os.environ})


def for_downloads() -> dict[str, str]:
    """The proxy of login shells, or else the one through which Docker pulls images."""
    return of_logins() or _of_engine()


def for_workers(subnet: str) -> dict[str, str]:
    """A proxy on the host's loopback is left out, as the node has its own loopback and cannot reach it."""
    found = of_logins()
    if not found or any(ON_LOOPBACK.fullmatch(found.get(name, "")) for name in NAMES[:2]):
        return {}
    direct = ",".join(filter(None, [found.get("no_proxy"), "localhost", "127.0.0.1", subnet]))
    return {**found, "no_proxy": direct, "NO_PROXY": direct}


def masked(output: str) -> str:
    return re.sub(r"(?<=://)\S+@", "********@", output)


def _of_engine() -> dict[str, str]:
    found: dict[str, str] = {}
    with suppress(OSError):
        environ = Path("/proc", engine.ENGINE_PID.read_text().strip(), "environ").read_text(errors="replace")
        found.update(re.findall(r"([^\0=]+)=([^\0]*)", environ))
    with suppress(OSError, ValueError):
        settings = json.loads(ENGINE_SETTINGS.read_bytes()).get("proxies", {})
        found.update({key.replace("-", "_"): value for key, value in settings.items()})
    return _among(found)


def _among(variables: Mapping[str, str]) -> dict[str, str]:
    """In both spellings, as programs disagree on which one counts."""
    found = {name: variables.get(name) or variables.get(name.upper()) for name in NAMES}
    if not (found["http_proxy"] or found["https_proxy"]):
        return {}
    return {key: value for name, value in found.items() if value for key in (name, name.upper())}
