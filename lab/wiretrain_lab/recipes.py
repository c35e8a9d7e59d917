"""What the lab's images and package repositories contain."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from . import wheels
from .cache import digest
from .debian import ROOTFS_OPTIONS, debian_rootfs
from .names import SERVICES, SSH_USER

HOST_SUITE = "trixie"
NODE_SUITE = "bookworm"

# What hosts and node images can install inside the lab.
REPOSITORIES = {
    HOST_SUITE: ("wireguard-tools", "wireguard-go", "ufw"),
    NODE_SUITE: (
        "wireguard-tools",
        "wireguard-go",
        "iproute2",
        "iptables",
        "jq",
        "g++",
        "python3-dev",
        "rsync",
        "openssh-server",
    ),
}


@dataclass(frozen=True)
class Recipe:
    name: str
    suite: str
    packages: tuple[str, ...]
    setup: tuple[str, ...]  # Shell commands, run inside the new root.
    requirements: tuple[str, ...] = ()  # If there are any, their wheels lie in /wheels during the setup.
    settings: tuple[str, ...] = ()  # Dockerfile instructions.

    @property
    def tag(self) -> str:
        return f"wiretrain-lab/{self.name}:{digest(self, ROOTFS_OPTIONS)}"

    def rootfs(self) -> Path:
        source = f"deb [trusted=yes] http://{SERVICES}/apt/{self.suite} ./"
        setup = [*self.setup, f"echo '{source}' >/etc/apt/sources.list", "rm -rf /wheels"]
        hooks = [f'chroot "$1" sh -c {shlex.quote(command)}' for command in setup]
        if self.requirements:
            hooks.insert(0, f'cp -r {shlex.quote(str(wheels.node_wheels()))} "$1/wheels"')
        return debian_rootfs(self.suite, self.packages, hooks)


# Hosts and the services container share this image: one more would add half a minute to the first start.
MACHINE = Recipe(
    name="machine",
    suite=HOST_SUITE,
    packages=(
        *("docker.io", "docker-cli", "openssh-server", "sudo", "python3", "python3-apt"),
        *("iproute2", "iptables", "iputils-arping", "nftables", "procps", "tcpdump"),
        *("apache2-utils", "dnsmasq-base", "docker-registry", "nginx"),
    ),
    setup=(
        f"useradd --create-home --shell /bin/bash {SSH_USER}",
        f"install -d -o {SSH_USER} -g {SSH_USER} -m 700 /home/{SSH_USER}/.ssh",
        f"echo '{SSH_USER} ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/{SSH_USER}",
        "rm /etc/ssh/ssh_host_*",
    ),
)

NODE = Recipe(
    name="node",
    suite=NODE_SUITE,
    packages=("python3", "python3-venv"),
    requirements=wheels.REQUIREMENTS,
    setup=(
        "python3 -m venv /opt/venv",
        f"/opt/venv/bin/pip --isolated install --no-cache-dir --no-compile --no-index --find-links=/wheels"
        f" {shlex.join(wheels.REQUIREMENTS)}",
        "rm -rf /opt/venv/lib/*/site-packages/torch/test",
        # By hash, because mmdebstrap resets file times, which would void ordinary bytecode. The file left
        # out is written for a later Python.
        "/opt/venv/bin/python -m compileall -q -f -j0 --invalidation-mode=checked-hash"
        " -x py312_ /opt/venv/lib",
    ),
    settings=(
        "ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8",
        'CMD ["bash"]',
    ),
)
