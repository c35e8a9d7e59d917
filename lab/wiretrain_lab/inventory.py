"""The Ansible inventory of a lab."""

import shlex
from collections.abc import Mapping

from .credentials import Credentials
from .names import SSH_USER


def render_inventory(
    addresses: Mapping[str, str],
    credentials: Credentials,
    node_image: str,
    wireguard_go: tuple[str, str] | None = None,
    pods: Mapping[str, tuple[str, int]] = {},
) -> str:
    lines = [
        "# Written by `wiretrain lab up`, which overwrites any changes.",
        "[gpus]",
        *(f"{name} ansible_host={address}" for name, address in addresses.items()),
        *(
            f"{name} ansible_host={address} ansible_port={port} ansible_user=root"
            for name, (address, port) in pods.items()
        ),
        "",
        "[all:vars]",
        f"ansible_user={SSH_USER}",
        f"ansible_ssh_private_key_file={credentials.private_key}",
        f"ansible_ssh_common_args={shlex.join(credentials.ssh_arguments)}",
        "ansible_python_interpreter=/usr/bin/python3",
        "node_gpus=0",
        f"node_image={node_image}",
    ]
    if wireguard_go:
        url, sha256 = wireguard_go
        lines += [f"node_wireguard_go={url}", f"node_wireguard_go_sha256={sha256}"]
    return "".join(f"{line}\n" for line in lines)
