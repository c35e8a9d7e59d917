"""A site's router: a NAT between its LAN and the lab's bridge, and a jump host for SSH."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from .firewall import render_firewall
from .host import Host
from .machine import bundled_files
from .network import BRIDGE_LINK, DEFAULT_MTU, LAN_LINK, MAX_MTU
from .recipes import MACHINE
from .shaping import slowed
from .site import Site
from .ssh_machine import SshMachine


@dataclass(frozen=True)
class Router(SshMachine):
    site: Site

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            self.ensure()
            with slowed(self, BRIDGE_LINK, self.site.link):
                yield
        finally:
            self._remove()

    @contextmanager
    def serving(self, host: Host) -> Iterator[None]:
        """Move the host from the lab's bridge to this router's LAN."""
        with ExitStack() as undo:
            self._lay_cable(host)
            join = f"""
                ip link set {LAN_LINK} mtu {DEFAULT_MTU} up
                ip address add {self.site.address(host.name)}/{self.site.subnet.prefixlen} dev {LAN_LINK}
                ip route add default via {self.site.gateway}
            """
            undo.enter_context(host.changed(join, f"ip link del {LAN_LINK}"))
            undo.enter_context(host.unplugged())
            self.run(f"ip link set {host.name} master lan up")
            yield

    def _lay_cable(self, host: Host) -> None:
        # It takes a container that sees both ends. This machine sees neither, so sites may share a subnet.
        self.place.engine.docker(
            *("run", "--rm", f"--label={self.place.label}", "--cap-add=NET_ADMIN", "--cap-add=SYS_PTRACE"),
            *("--security-opt=apparmor=unconfined", f"--network=container:{self.container}"),
            *(f"--pid=container:{host.container}", MACHINE.tag),
            *f"ip link add {host.name} mtu {MAX_MTU} type veth peer name {LAN_LINK} netns 1".split(),
        )

    def _options(self) -> list[str]:
        settings = {"net.ipv4.ip_forward": 1}
        if self.site.udp_timeout is not None:
            for name in ("udp_timeout", "udp_timeout_stream"):
                settings[f"net.netfilter.nf_conntrack_{name}"] = self.site.udp_timeout
        variables = {
            "LAB_ADDRESS": self.address,
            "LAB_WAN": self.place.network.subnet,
            "LAB_LAN": self.site.subnet,
            "LAB_GATEWAY": f"{self.site.gateway}/{self.site.subnet.prefixlen}",
            "LAB_MTU": self.site.link.mtu,
            "LAB_MAX_MTU": MAX_MTU,
        }
        return [
            "--device=/dev/net/tun",
            *(f"--sysctl={name}={value}" for name, value in settings.items()),
            *(f"--env={name}={value}" for name, value in variables.items()),
        ]

    def _files(self) -> dict[str, bytes]:
        firewall = {"etc/nftables.conf": render_firewall(self.site).encode()}
        return super()._files() | bundled_files("router") | firewall
