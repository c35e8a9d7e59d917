"""A lab host: a machine with sshd and a Docker engine."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from . import ipv6, wheels
from .errors import LabError
from .images import SEED
from .link import Link
from .machine import NESTING, bundled_files
from .names import REGISTRY
from .network import BRIDGE_LINK, LAN_LINK
from .shaping import slowed
from .ssh_machine import SshMachine


@dataclass(frozen=True)
class Host(SshMachine):
    shared: tuple[Path, ...] = ()

    @property
    def uplink(self) -> str:
        """The name of the device that the host's traffic takes now."""
        in_a_site = self.run(f"ip link show {LAN_LINK}", check=False).returncode == 0
        return LAN_LINK if in_a_site else BRIDGE_LINK

    def reinstall(self) -> None:
        """Give the host a fresh disk, and so new keys and a new machine id, at the same name and address."""
        self._remove()
        self.ensure()

    def restart_engine(self) -> None:
        """Restart only the host's Docker engine."""
        self.run("service docker restart")

    @contextmanager
    def shaped(self, link: Link) -> Iterator[None]:
        """Make the host's uplink this link."""
        device = self.uplink
        mtu = self.run(f"cat /sys/class/net/{device}/mtu").stdout.strip()
        resize = f"ip link set {device} mtu"
        with slowed(self, device, link), self.changed(f"{resize} {link.mtu}", f"{resize} {mtu}"):
            yield

    @contextmanager
    def with_ipv6(self, engine: bool = True) -> Iterator[str]:
        """Give the host an IPv6 address on the lab's bridge. With `engine`, its Docker manages ip6tables."""
        self._require_bridge("have an IPv6 address")
        with (
            ipv6.addressed(self, BRIDGE_LINK) as address,
            ipv6.engine_rules(self) if engine else nullcontext(),
        ):
            yield address

    @contextmanager
    def readdressed(self) -> Iterator[str]:
        """Swap the host's address for a free one. `address` and the DNS server keep the old one."""
        self._require_bridge("change its address")
        (address,) = self.place.free_addresses(1)
        self._trust_as(address)
        with self.changed(self._claim(address), self._claim(self._current_address())):
            yield address

    def unplugged(self) -> AbstractContextManager[None]:
        """Take the host off the lab's bridge."""
        return self.changed(
            f"ip -4 address flush dev {BRIDGE_LINK}; ip link set {BRIDGE_LINK} down",
            f"ip link set {BRIDGE_LINK} up; {self._claim(self._current_address())}",
        )

    def _require_bridge(self, purpose: str) -> None:
        if self.uplink != BRIDGE_LINK:
            raise LabError(f"{self.name} cannot {purpose} while it is in a site.")

    def _current_address(self) -> str:
        (link,) = json.loads(self.run(f"ip -4 -json address show {BRIDGE_LINK}").stdout)
        return str(link["addr_info"][0]["local"])

    def _claim(self, address: str) -> str:
        return f"""
            ip -4 address flush dev {BRIDGE_LINK}
            ip address add {address}/{self.place.network.subnet.prefixlen} broadcast + dev {BRIDGE_LINK}
            lab-announce {address}
        """

    def _options(self) -> list[str]:
        shared = (
            f"--device={path}" if path.is_char_device() else f"--volume={path}:{path}:ro"
            for path in self.shared
        )
        # The engine's data needs a volume, because overlayfs cannot write to overlayfs.
        return [*NESTING, "--volume=/var/lib/docker", f"--volume={SEED}:/seed:ro", *shared]

    def _files(self) -> dict[str, bytes]:
        engine_settings = {
            "dns": [self.place.resolver],  # Or else containers may be given public resolvers.
            "insecure-registries": [REGISTRY],
            "storage-driver": "overlay2",
        }
        settings = {ipv6.ENGINE_SETTINGS.lstrip("/"): json.dumps(engine_settings, indent=2).encode()}
        return super()._files() | bundled_files("host") | settings

    def _is_ready(self) -> bool:
        return super()._is_ready() and self.run("docker version", check=False).returncode == 0

    def add_packages(self, *requirements: str) -> str:
        """Copy Python packages here, and return their folder, for node_volumes and a job's PYTHONPATH."""
        source = wheels.packages(*requirements)
        self.place.engine.docker("cp", source, f"{self.container}:/srv/")
        self.run(f"chmod -R a+rX /srv/{source.name}")
        return f"/srv/{source.name}"
