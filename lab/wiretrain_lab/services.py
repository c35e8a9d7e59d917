"""The services container: all of the outside world that the lab's hosts get to see."""

import hashlib
import shlex
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from .images import repositories
from .machine import Machine, bundled_files
from .names import REGISTRY
from .recipes import HOST_SUITE

WEB_ROOT = PurePosixPath("/srv/http")


class Services(Machine):
    """DNS, the package repositories, a folder served over HTTP, and an image registry."""

    registry = REGISTRY
    registry_user = "lab"
    registry_password = "lab-registry-password"

    def wireguard_go(self) -> tuple[str, str]:
        """The URL and the SHA-256 of Debian 13's package, which hosts cannot fetch from Debian."""
        (package,) = repositories()[HOST_SUITE].glob("wireguard-go_*.deb")
        url = f"http://{self.fqdn}/apt/{HOST_SUITE}/{quote(package.name)}"
        return url, hashlib.sha256(package.read_bytes()).hexdigest()

    def publish(self, local_path: Path, name: str) -> str:
        """Serve a copy of a file or folder, in place of any earlier one of that name, and return its URL."""
        target = WEB_ROOT / "files" / name
        self.run(f"rm -rf {shlex.quote(str(target))} && mkdir -p {shlex.quote(str(target.parent))}")
        self.place.engine.docker("cp", "--follow-link", local_path.absolute(), f"{self.container}:{target}")
        return f"http://{self.fqdn}/files/{quote(name)}"

    def set_names(self, addresses: Mapping[str, str]) -> None:
        """Make the DNS server answer each name with its address. Other names keep theirs."""
        writes = [
            f"echo {shlex.quote(f'{address} {name}')} >/etc/lab-names/{shlex.quote(name)}"
            for name, address in addresses.items()
        ]
        self.run(" && ".join([*writes, 'kill -HUP "$(cat /run/dnsmasq.pid)"']))

    def _options(self) -> list[str]:
        return [
            f"--env=LAB_REGISTRY_USER={self.registry_user}",
            f"--env=LAB_REGISTRY_PASSWORD={self.registry_password}",
            *(f"--volume={path}:{WEB_ROOT}/apt/{suite}:ro" for suite, path in repositories().items()),
        ]

    def _files(self) -> dict[str, bytes]:
        return bundled_files("services")

    def _is_ready(self) -> bool:
        # The registry starts last.
        return bool(self.run("ss --no-header --listening --tcp sport = 5000", check=False).stdout)
