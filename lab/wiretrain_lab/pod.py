"""A lab pod: a container as providers rent it out, with Docker's default capabilities and one TCP port."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from .link import Link
from .machine import Machine, bundled_files
from .network import BRIDGE_LINK
from .recipes import NODE
from .shaping import slowed
from .ssh_machine import SshMachine

FIRST_PORT = 40022
VOLUME = "/workspace"


class Provider(Machine):
    """What lies outside one pod: its network, which the pod cannot change, and its volume."""

    def mapped_port(self) -> int:
        return int(self.run("cat /etc/lab-port").stdout)

    def map_port(self, port: int) -> None:
        self.run(f"lab-map-port {port}")

    def _options(self) -> list[str]:
        return ["--device=/dev/net/tun", f"--volume={VOLUME}", f"--env=LAB_FIRST_PORT={FIRST_PORT}"]

    def _files(self) -> dict[str, bytes]:
        return bundled_files("provider")

    def _is_ready(self) -> bool:
        return self.run("nft list table inet provider", check=False).returncode == 0

    @property
    def container(self) -> str:
        return f"{super().container}-provider"


@dataclass(frozen=True)
class Pod(SshMachine):
    @cached_property
    def provider(self) -> Provider:
        return Provider(self.place, self.name, self.address)

    @property
    def ssh_port(self) -> int:
        return self.provider.mapped_port()

    def ensure(self) -> None:
        self.provider.ensure()
        super().ensure()

    def reset(self) -> None:
        """Wipe its disk and map another port to it. It keeps its volume."""
        self._remove()
        self.provider.map_port(self.ssh_port + 1)
        self.ensure()

    @contextmanager
    def shaped(self, link: Link) -> Iterator[None]:
        with slowed(self.provider, BRIDGE_LINK, link):
            yield

    @property
    def _image(self) -> str:
        return NODE.tag

    def _common_options(self) -> list[str]:
        return [f"--label={self.place.label}", "--stop-timeout=0"]

    def _options(self) -> list[str]:
        # By its id, so that a pod is made anew when its provider is.
        provider = self.place.engine.inspect("container", self.provider.container)
        return [
            *(f"--network=container:{provider}", f"--volumes-from={provider}", "--shm-size=1g"),
            *(f"--env=LAB_POD={self.name}", "--env=JUPYTER_PASSWORD=lab-jupyter-password"),
        ]

    def _files(self) -> dict[str, bytes]:
        return bundled_files("pod") | {"etc/lab-authorized-keys": self.credentials.public_key.read_bytes()}
