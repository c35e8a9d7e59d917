"""A lab host: a machine with sshd and a Docker engine."""

import json
import socket
from dataclasses import dataclass

from .credentials import Credentials
from .images import SEED
from .machine import NESTING, Machine, bundled_files
from .names import REGISTRY, SSH_USER


@dataclass(frozen=True)
class Host(Machine):
    credentials: Credentials

    def ensure(self) -> None:
        super().ensure()
        key = self.run("cat /etc/ssh/ssh_host_ed25519_key.pub").stdout
        self.credentials.trust([self.address, self.fqdn], key)

    def reinstall(self) -> None:
        """Give the host a fresh disk, and so new keys and a new machine id, at the same name and address."""
        self._remove()
        self.ensure()

    def restart_engine(self) -> None:
        """Restart only the host's Docker engine."""
        self.run("lab-engine stop && lab-engine start")
        self._wait_until_ready()

    def _options(self) -> list[str]:
        # The engine's data needs a volume, because overlayfs cannot write to overlayfs.
        return [*NESTING, "--volume=/var/lib/docker", f"--volume={SEED}:/seed:ro"]

    def _files(self) -> dict[str, bytes]:
        engine_settings = {
            "dns": [self.site.resolver],  # Or else containers may be given public resolvers.
            "insecure-registries": [REGISTRY],
            "storage-driver": "overlay2",
        }
        return bundled_files("host") | {
            "etc/docker/daemon.json": json.dumps(engine_settings, indent=2).encode(),
            f"home/{SSH_USER}/.ssh/authorized_keys": self.credentials.public_key.read_bytes(),
        }

    def _is_ready(self) -> bool:
        return self._sshd_answers() and self.run("docker version", check=False).returncode == 0

    def _sshd_answers(self) -> bool:
        try:
            with socket.create_connection((self.address, 22), timeout=2) as connection:
                return connection.recv(4) == b"SSH-"
        except OSError:
            return False
