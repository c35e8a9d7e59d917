"""Asks the Docker engine what it has."""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path
from typing import Any

from ..commands import CommandError, run, succeeds
from ..contract.files import digest_of
from ..contract.survey import Engine

MESH_LABEL = "wiretrain.mesh"
# The host role touches this before it installs the NVIDIA hook, which dockerd looks for only as it starts.
HOOK_INSTALLED = Path("/run/wiretrain-gpu-hook")
ENGINE_PID = Path("/run/docker.pid")


def survey(mesh_name: str, port: int) -> Engine:
    engine = Engine(
        installed=shutil.which("docker") is not None,
        error=None,
        containers=[],
        port_holder=None,
        misses_hook=False,
    )
    try:
        listing = run("docker", "ps", "--format", "{{.Names}}\t{{.Ports}}")
    except CommandError as error:
        engine["error"] = str(error)
        return engine
    for name, ports in (line.split("\t") for line in listing.splitlines()):
        if name != mesh_name:
            engine["containers"].append(name)
        spans = re.findall(r":(\d+)(?:-(\d+))?->[\d-]+/udp", ports)
        if any(int(low) <= port <= int(high or low) for low, high in spans):
            engine["port_holder"] = name
    if HOOK_INSTALLED.exists() and ENGINE_PID.exists():
        engine["misses_hook"] = HOOK_INSTALLED.stat().st_mtime > ENGINE_PID.stat().st_mtime
    return engine


def inspect(kind: str, name: str) -> Any:
    """Return None if the engine has no such container, image or network."""
    try:
        return json.loads(run("docker", kind, "inspect", "--", name))[0]
    except CommandError as error:
        if re.search(r"no such (container|image|network|object)|not found", str(error), re.I):
            return None
        raise


def translates_ipv6() -> bool:
    """Without that, a container's IPv6 address leads nowhere."""
    return succeeds("ip6tables", "--table=nat", "--list-rules", "DOCKER") or succeeds(
        "nft", "list", "table", "ip6", "docker-bridges"
    )


def image_digest(image: Any) -> str:
    """Equal for equal images on any engine; the image's id depends on the engine's storage back end."""
    return digest_of([image["RootFS"]["Layers"], image["Config"].get("Env") or []])
