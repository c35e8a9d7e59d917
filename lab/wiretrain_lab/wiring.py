"""Hosts in sites, and the way to them."""

import secrets
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from .credentials import Credentials
from .errors import LabError
from .host import Host
from .machine import Place
from .names import SSH_USER
from .network import BRIDGE_LINK
from .router import Router
from .site import Site


@dataclass(frozen=True)
class Wiring:
    routers: Mapping[str, Router]
    hosts: Mapping[str, Host]
    _id: str = field(default_factory=lambda: secrets.token_hex(4))

    def address(self, name: str) -> str:
        """The host's address on its LAN, or on the lab's bridge if it is in no site."""
        router = self._router(name)
        return router.site.address(name) if router else self.hosts[name].address

    def ssh_variables(self, name: str) -> str:
        """The variables, for the host's line in an INI inventory, by which Ansible reaches it."""
        router = self._router(name)
        if not router:
            return f"ansible_host={self.address(name)}"
        arguments = _ssh_arguments(self.hosts[name])
        if router.site.ssh == "forwarded":
            variables = {"ansible_host": router.address, "ansible_port": str(router.site.ssh_port(name))}
        else:
            variables = {"ansible_host": self.address(name)}
            jump = ["ssh", "-i", str(router.credentials.private_key), *_ssh_arguments(router)]
            jump += ["-W", "%h:%p", f"{SSH_USER}@{router.address}"]
            arguments += ["-o", f"ProxyCommand={shlex.join(jump)}"]
        variables["ansible_ssh_common_args"] = shlex.join(arguments)
        # Ansible would share a connection among hosts of one address, and reuse one whose router is gone.
        variables["ansible_control_path"] = f"%(directory)s/{name}-{self._id}-%%r"
        return " ".join(f"{key}={shlex.quote(value)}" for key, value in variables.items())

    def _router(self, name: str) -> Router | None:
        if name not in self.hosts:
            raise LabError(f"The lab has no host named {name}.")
        return next((router for router in self.routers.values() if name in router.site.hosts), None)


@contextmanager
def wire(
    place: Place, credentials: Credentials, hosts: Sequence[Host], sites: Mapping[str, Site]
) -> Iterator[Wiring]:
    by_name = {host.name: host for host in hosts}
    _check(place, by_name, sites)
    addresses = place.free_addresses(len(sites))
    routers = {
        name: Router(place, f"router-{name}", address, credentials, site)
        for (name, site), address in zip(sites.items(), addresses, strict=True)
    }
    with ExitStack() as undo:
        for router in routers.values():
            undo.enter_context(router.running())
            for name in router.site.hosts:
                undo.enter_context(router.serving(by_name[name]))
        yield Wiring(routers, by_name)


def _check(place: Place, hosts: Mapping[str, Host], sites: Mapping[str, Site]) -> None:
    members = [name for site in sites.values() for name in site.hosts]
    for name in members:
        if name not in hosts:
            raise LabError(f"The lab has no host named {name}.")
        if members.count(name) > 1 or hosts[name].uplink != BRIDGE_LINK:
            raise LabError(f"{name} can be in only one site.")
    for name, site in sites.items():
        if site.subnet.overlaps(place.network.subnet):
            raise LabError(f"The subnet of {name} overlaps the lab's own, {place.network.subnet}.")
        if place.engine.inspect("container", f"{place.network.name}-router-{name}"):
            raise LabError(f"The lab already has a site named {name}.")


def _ssh_arguments(machine: Host | Router) -> list[str]:
    return [*machine.credentials.ssh_arguments, "-o", f"HostKeyAlias={machine.fqdn}"]
