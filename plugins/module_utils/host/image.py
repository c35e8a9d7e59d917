"""Gets node_image onto the host and layers the tunnel's tools on it."""

from __future__ import annotations

import json
import os
import re
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..commands import CommandError, run
from ..contract.errors import WiretrainError
from ..contract.files import digest_of
from . import engine

SLOW_SECONDS = 4 * 3600

# wireguard-go is optional: only a host whose kernel lacks WireGuard needs it, and the supervisor says so.
INSTALL = """\
set -eu
if command -v apt-get >/dev/null; then
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq || echo "Going on with the repositories that answered."
    fallback=$(apt-cache search --names-only '^wireguard-go$' | cut -d' ' -f1)
    apt-get install -qq --no-install-recommends wireguard-tools iproute2 iptables $fallback "$@"
    rm -rf /var/lib/apt/lists/*
elif command -v dnf >/dev/null; then
    dnf install -y -q --setopt=install_weak_deps=False wireguard-tools iproute iptables "$@"
    dnf install -y -q wireguard-go || echo "Going on without wireguard-go."
    dnf clean all
else
    echo "node_image has neither apt-get nor dnf. Use an image based on Debian, Ubuntu, Fedora or Rocky."
    exit 1
fi
python3 -c 'import sys; sys.exit(sys.version_info < (3, 9))' || {
    echo "node_image needs python3, 3.9 or later, on the PATH that its ENV sets."
    exit 1
}
"""


@dataclass(frozen=True)
class Layer:
    base: str
    packages: list[str]
    requirements: str | None

    def recipe(self, base_image: Any) -> str:
        return digest_of([engine.image_digest(base_image), INSTALL, self.packages, self.requirements])

    def dockerfile(self) -> str:
        lines = [
            f"FROM {self.base}",
            "USER root",
            "COPY install.sh /tmp/wiretrain-install.sh",
            f"RUN {json.dumps(['/bin/sh', '/tmp/wiretrain-install.sh', *self.packages])}",
        ]
        if self.requirements is not None:
            pip = "python3 -m pip install --no-cache-dir -r /tmp/wiretrain-requirements.txt"
            lines += [
                "COPY requirements.txt /tmp/wiretrain-requirements.txt",
                f"RUN {json.dumps(['env', 'PIP_BREAK_SYSTEM_PACKAGES=1', *shlex.split(pip)])}",
            ]
        return "\n".join(lines) + "\n"

    def build(self, tag: str) -> None:
        with tempfile.TemporaryDirectory(prefix="wiretrain-") as context:
            Path(context, "Dockerfile").write_text(self.dockerfile())
            Path(context, "install.sh").write_text(INSTALL)
            Path(context, "requirements.txt").write_text(self.requirements or "", encoding="utf-8")
            try:
                run("docker", "build", "--force-rm", "--tag", tag, context, timeout=SLOW_SECONDS)
            except CommandError as error:
                raise WiretrainError(
                    f"cannot add the tunnel's tools and your packages to {self.base}: {error}"
                ) from error


def repository(mesh_name: str) -> str:
    return f"wiretrain-node/{re.sub(r'[^a-z0-9]+', '-', mesh_name.lower())}-{digest_of(mesh_name)[:6]}"


def pull(name: str, login: dict[str, str]) -> None:
    """A login lives only as long as the pull; without one, root's own Docker logins apply."""
    try:
        if not login:
            run("docker", "pull", "--quiet", name, timeout=SLOW_SECONDS)
            return
        first, slash, _ = name.partition("/")
        registry = [first] if slash and (re.search("[.:]", first) or first == "localhost") else []
        with tempfile.TemporaryDirectory(prefix="wiretrain-") as config:
            env = {**os.environ, "DOCKER_CONFIG": config}
            user = f"--username={login['username']}"
            run("docker", "login", user, "--password-stdin", *registry, stdin=login["password"], env=env)
            run("docker", "pull", "--quiet", name, timeout=SLOW_SECONDS, env=env)
    except CommandError as error:
        raise WiretrainError(
            f"cannot pull {name}: {error}\nCheck node_image. A private one needs node_registry_username and "
            "node_registry_password; one that is only on the controller needs node_image_source=controller."
        ) from error


def load(archive: str) -> None:
    run("docker", "load", "--quiet", "--input", archive, timeout=SLOW_SECONDS)


def remove_layers(mesh_name: str, *, keep: str | None = None) -> None:
    for tag in run("docker", "images", "--format", "{{.Repository}}:{{.Tag}}", repository(mesh_name)).split():
        if tag != keep:
            run("docker", "rmi", "--force", tag)
