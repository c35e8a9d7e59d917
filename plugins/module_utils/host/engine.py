"""Asks the Docker engine what it has."""

from __future__ import annotations

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from ..commands import CommandError, run, succeeds
from ..contract.errors import WiretrainError
from ..contract.files import digest_of
from ..contract.survey import Engine

MESH_LABEL = "wiretrain.mesh"
# The host role touches this before it installs the NVIDIA hook, which dockerd looks for only as it starts.
HOOK_INSTALLED = Path("/run/wiretrain-gpu-hook")
ENGINE_PID = Path("/run/docker.pid")
REPORTED_SETTINGS = ("Driver", "CgroupDriver", "CgroupVersion", "DefaultRuntime", "LiveRestoreEnabled")
RULE_LISTINGS = (
    "iptables --wait --table=nat --list-rules PREROUTING",
    "nft list table ip docker-bridges",
    "iptables-legacy --wait --table=nat --list-rules PREROUTING",
)
REMEDIES = {
    "could not select device driver|GPU vendor from CDI|CDI spec not found|unresolvable CDI devices": (
        "Docker cannot hand out GPUs, most likely as it was started before the NVIDIA Container Toolkit was "
        "installed. Restart Docker."
    ),
    "driver/library version mismatch": "The driver has been upgraded since it was loaded. Reboot the host.",
    "unsatisfied condition: cuda": "The image needs a newer driver. Upgrade it, or change node_image.",
    "No chain/target/match by that name|iptables failed": (
        "Docker's rules are gone from the host's firewall, as after a flush or a reload. Restart Docker."
    ),
    "no space left on device": "Docker's disk is full. `docker system df` shows what takes the room.",
    "toomanyrequests": "The registry limits pulls without a login. Set node_registry_username, or try later.",
}


def survey(mesh_name: str, port: int) -> Engine:
    engine = Engine(
        kind=_kind(),
        installed=all(map(shutil.which, ("docker", "dockerd"))),
        error=None,
        containers=[],
        port_holder=None,
        misses_hook=False,
        has_lost_rules=False,
        version=None,
        settings={},
    )
    if engine["kind"] != "docker":
        engine["error"] = f"it is {engine['kind']}"
        return engine
    try:
        listing, facts = run("docker", "ps", "--format", "{{.Names}}\t{{.Ports}}"), info()
    except CommandError as error:
        engine["error"] = str(error)
        return engine
    engine["installed"], engine["version"] = True, facts["ServerVersion"]
    engine["settings"] = {key: str(facts.get(key)) for key in REPORTED_SETTINGS}
    engine["settings"]["SecurityOptions"] = ", ".join(security_options(facts))
    engine["has_lost_rules"] = _has_lost_rules()
    if "rootless" in security_options(facts):
        engine["kind"] = "rootless"
    for name, ports in (line.split("\t") for line in listing.splitlines()):
        if name != mesh_name:
            engine["containers"].append(name)
        spans = re.findall(r":(\d+)(?:-(\d+))?->[\d-]+/udp", ports)
        if any(int(low) <= port <= int(high or low) for low, high in spans):
            engine["port_holder"] = name
    if HOOK_INSTALLED.exists() and ENGINE_PID.exists():
        engine["misses_hook"] = HOOK_INSTALLED.stat().st_mtime > ENGINE_PID.stat().st_mtime
    return engine


def info() -> Any:
    return json.loads(run("docker", "info", "--format", "{{json .}}"))


def security_options(facts: Any) -> list[str]:
    return re.findall(r"name=([\w-]+)", " ".join(facts.get("SecurityOptions") or []))


def _kind() -> Literal["docker", "podman", "snap"]:
    program = Path(shutil.which("docker") or "/snap/bin/docker")
    if not program.exists():
        return "docker"
    if program.resolve().name == "snap":
        return "snap"
    # The package podman-docker installs a script, and people make a link.
    is_podman = program.resolve().name == "podman" or (
        shutil.which("podman") and "podman" in run(str(program), "--version")
    )
    return "podman" if is_podman else "docker"


def _has_lost_rules() -> bool:
    listings = []
    for command in RULE_LISTINGS:
        with suppress(CommandError):
            listings.append(run(*command.split()))
            if re.search("-j DOCKER|chain nat-prerouting-and-output", listings[-1]):
                return False
    return bool(listings)


def explained(error: WiretrainError) -> WiretrainError:
    """Docker's error, followed by its usual cause."""
    remedy = next((text for pattern, text in REMEDIES.items() if re.search(pattern, str(error))), None)
    return WiretrainError(f"{error}\n{remedy}") if remedy else error


def inspect(kind: str, name: str) -> Any:
    """Return None if the engine has no such container, image or network."""
    try:
        return json.loads(run("docker", kind, "inspect", "--", name))[0]
    except CommandError as error:
        if re.search(r"no such (container|image|network|object)|not found", str(error), re.I):
            return None
        raise


def translates_ipv6() -> bool:
    """Whether Docker does NAT for IPv6, without which a container cannot reach IPv6 peers."""
    return succeeds("ip6tables", "--table=nat", "--list-rules", "DOCKER") or succeeds(
        "nft", "list", "table", "ip6", "docker-bridges"
    )


def image_digest(image: Any) -> str:
    """Equal for equal images on any engine; the image's id depends on the engine's storage back end."""
    return digest_of([image["RootFS"]["Layers"], image["Config"].get("Env") or []])
