"""The controller's side of SSH: its key, and the host keys that it trusts."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .commands import run
from .tools import require_program

_known_hosts_lock = threading.Lock()  # Hosts boot side by side.


@dataclass(frozen=True)
class Credentials:
    folder: Path

    @property
    def private_key(self) -> Path:
        return self.folder / "id_ed25519"

    @property
    def public_key(self) -> Path:
        return self.folder / "id_ed25519.pub"

    @property
    def known_hosts(self) -> Path:
        return self.folder / "known_hosts"

    @property
    def ssh_arguments(self) -> list[str]:
        # ssh splits an unquoted path at its spaces.
        options = [
            f'UserKnownHostsFile="{self.known_hosts}"',
            "StrictHostKeyChecking=yes",
            "IdentitiesOnly=yes",
        ]
        return [word for option in options for word in ("-o", option)]

    def ensure_key(self) -> None:
        if not self.private_key.exists():
            keygen = require_program("ssh-keygen", "openssh-client")
            run([keygen, "-q", "-t", "ed25519", "-N", "", "-C", "wiretrain-lab", "-f", self.private_key])

    def trust(self, names: Sequence[str], public_key: str) -> None:
        """Record a host's key, in place of any that it had before."""
        host = ",".join(names)
        algorithm, key = public_key.split()[:2]
        with _known_hosts_lock:
            lines = self.known_hosts.read_text().splitlines() if self.known_hosts.exists() else []
            lines = [line for line in lines if not line.startswith(f"{host} ")]
            lines.append(f"{host} {algorithm} {key}")
            # Renamed into place, because ssh may be reading it to reach another host.
            partial = self.known_hosts.with_suffix(".partial")
            partial.write_text("".join(f"{line}\n" for line in sorted(lines)))
            partial.replace(self.known_hosts)
