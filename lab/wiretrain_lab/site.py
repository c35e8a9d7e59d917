"""The description of a private network behind a NAT."""

from collections.abc import Mapping
from ipaddress import IPv4Network
from typing import Literal

from .errors import LabError
from .link import Link

FIRST_HOST = 10
FIRST_SSH_PORT = 2210


class Site:
    """Hosts, by name, on a LAN of their own. `forward` maps a UDP port of the router to a host's port."""

    def __init__(
        self,
        *hosts: str,
        nat: Literal["preserving", "random"] = "preserving",
        subnet: str = "192.168.1.0/24",
        forward: Mapping[int, tuple[str, int]] | None = None,
        udp_timeout: int | None = None,
        link: Link | None = None,
        ssh: Literal["jump", "forwarded"] = "jump",
    ) -> None:
        self.hosts, self.nat, self.udp_timeout, self.ssh = hosts, nat, udp_timeout, ssh
        self.forward, self.link = dict(forward or {}), link or Link()
        try:
            self.subnet = IPv4Network(subnet)
        except ValueError as error:
            raise LabError(f"A site needs an IPv4 subnet: {error}.") from None
        if FIRST_HOST + len(hosts) >= self.subnet.num_addresses:
            raise LabError(f"{subnet} is too small for a site whose hosts start at .{FIRST_HOST}.")
        if nat not in ("preserving", "random"):
            raise LabError(f"A site's nat is preserving or random, not {nat}.")
        if ssh not in ("jump", "forwarded"):
            raise LabError(f"A site's ssh is jump or forwarded, not {ssh}.")
        for host, _ in self.forward.values():
            if host not in hosts:
                raise LabError(f"A site cannot forward a port to {host}, which is not one of its hosts.")

    @property
    def gateway(self) -> str:
        return str(self.subnet[1])

    def address(self, host: str) -> str:
        return str(self.subnet[FIRST_HOST + self.hosts.index(host)])

    def ssh_port(self, host: str) -> int:
        """The router's port that leads to the host's sshd, with ssh="forwarded"."""
        return FIRST_SSH_PORT + self.hosts.index(host)
