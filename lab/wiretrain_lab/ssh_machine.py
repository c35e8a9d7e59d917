"""What hosts and routers have in common: an sshd that the controller trusts and may log in to."""

import socket
from dataclasses import dataclass

from .credentials import Credentials
from .machine import Machine, bundled_files
from .names import SSH_USER


@dataclass(frozen=True)
class SshMachine(Machine):
    credentials: Credentials

    @property
    def ssh_port(self) -> int:
        return 22

    def ensure(self) -> None:
        super().ensure()
        self._trust_as(self.address, self.fqdn)

    def _trust_as(self, *names: str) -> None:
        names = names if (port := self.ssh_port) == 22 else tuple(f"[{name}]:{port}" for name in names)
        self.credentials.trust(names, self.run("cat /etc/ssh/ssh_host_ed25519_key.pub").stdout)

    def _files(self) -> dict[str, bytes]:
        return bundled_files("ssh") | {
            f"home/{SSH_USER}/.ssh/authorized_keys": self.credentials.public_key.read_bytes()
        }

    def _is_ready(self) -> bool:
        try:
            with socket.create_connection((self.address, self.ssh_port), timeout=2) as connection:
                return connection.recv(4) == b"SSH-"
        except OSError:
            return False
