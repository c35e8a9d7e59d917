"""Reads what a host is and has. Changes nothing."""

from __future__ import annotations

import fcntl
import os
import platform
import pwd
import re
import resource
import shutil
import socket
import sys
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address
from pathlib import Path

from ..commands import CommandError, run, succeeds
from ..contract.files import digest_of
from ..contract.pods import Pod
from ..contract.survey import Firewall, Folder, System
from . import nvidia

CAP_NET_ADMIN, CAP_SYS_ADMIN, CAP_SYS_RESOURCE = 12, 21, 24
CONTAINER_INTERFACES = ("docker", "br-", "veth", "virbr", "cni")
NARROWEST_DEFAULT_ROUTE = 7  # VPNs claim all traffic with routes such as 0.0.0.0/1.
SIOCGIFADDR, SIOCGIFNETMASK = 0x8915, 0x891B
TEMPORARY_OR_DEPRECATED = 0x21
MOST_LOCAL_ADDRESSES = 4
PROVIDERS_VOLUME = "/workspace"
OS_RELEASE = Path("/etc/os-release")
# Oracle and Amazon Linux both say that they are like Fedora, whose Docker package neither has.
FAMILIES = {name: name for name in ("debian", "ubuntu", "rhel", "fedora", "amzn")} | {"ol": "rhel"}


def identity() -> str:
    """Tells whether two inventory names are one machine.

    The machine id would not do, as clones share it, nor the boot id alone, as containers share it.
    """
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return digest_of([boot, os.readlink("/proc/self/ns/net")])


def system() -> System:
    return System(
        name=_os_release().get("PRETTY_NAME", platform.system()),
        kernel=platform.release(),
        architecture=platform.machine(),
        python=platform.python_version(),
        gpu_toolkit=nvidia.toolkit_version(),
    )


def distribution() -> str:
    """Whose repositories fit, by ID or else by ID_LIKE."""
    release = _os_release()
    words = f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".split()
    return next((FAMILIES[word] for word in words if word in FAMILIES), platform.system())


def package_manager() -> str | None:
    name, program = ("apt", "apt-get") if distribution() in ("debian", "ubuntu") else ("dnf", "dnf")
    return name if distribution() in FAMILIES.values() and shutil.which(program) else None


def lacks_docker_modules() -> bool:
    """RHEL 10 keeps the modules of Docker's firewall in a package that cloud images leave out."""
    has_modules = Path("/lib/modules", platform.release()).exists()
    return has_modules and distribution() == "rhel" and not succeeds("modprobe", "-n", "xt_addrtype")


def _os_release() -> dict[str, str]:
    return assignments(OS_RELEASE)


def assignments(path: Path) -> dict[str, str]:
    """Read a file of KEY=value lines, such as /etc/environment."""
    found = (re.fullmatch(r"\s*(?:export +)?(\w+)=(.*?)\s*", line) for line in _lines(path))
    return {match[1]: match[2].strip("\"'") for match in found if match}


def can_run_containers() -> bool:
    return _is_capable(CAP_NET_ADMIN) and _is_capable(CAP_SYS_ADMIN)


def pod(*, is_taken: bool) -> Pod:
    keys = (" ".join(path.read_text().split()[:2]) for path in Path("/etc/ssh").glob("ssh_host_*_key.pub"))
    volume = PROVIDERS_VOLUME if os.path.ismount(PROVIDERS_VOLUME) else None
    return Pod(host_keys=sorted(keys), is_taken=is_taken, volume=volume, ssh_port=None)


def most_open_files() -> int:
    """The highest limit on open files that root can set, capped at Docker's default before version 29."""
    own = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    kernels = int(Path("/proc/sys/fs/nr_open").read_text())
    return min(1 << 20, kernels if _is_capable(CAP_SYS_RESOURCE) else own)


def _is_capable(capability: int) -> bool:
    bounding = re.findall(r"CapBnd:\s*(\w+)", Path("/proc/self/status").read_text())[0]
    return bool(int(bounding, 16) >> capability & 1)


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def login() -> tuple[str | None, list[int]]:
    """The SSH user's `uid:gid`, unless that is root, and its other groups."""
    name = os.environ.get("SUDO_USER") or os.environ.get("DOAS_USER") or "root"
    try:
        uid, gid = pwd.getpwnam(name)[2:4]
    except KeyError:  # An account in a directory that this Python cannot ask.
        uid, gid = (int(os.environ.get(key, "0")) for key in ("SUDO_UID", "SUDO_GID"))
    return (f"{uid}:{gid}", sorted(set(os.getgrouplist(name, gid)) - {0, gid})) if uid else (None, [])


def routes() -> dict[str, str]:
    """Network -> interface, without default routes."""
    return {
        str(network): name for name, network in _route_table() if network.prefixlen > NARROWEST_DEFAULT_ROUTE
    }


def uplink_mtu() -> int:
    """Of the default route's interface; without one, the smallest of those that lead off the host."""
    table = _route_table()
    names = [name for name, network in table if network.prefixlen <= NARROWEST_DEFAULT_ROUTE]
    names = names or [name for name, _ in table if not name.startswith(CONTAINER_INTERFACES)]
    return min((int(Path("/sys/class/net", name, "mtu").read_text()) for name in names), default=1500)


def local_addresses() -> list[str]:
    """Where a neighbour might reach this host, with prefix lengths. IPv4 comes first."""
    names = {name for _, name in socket.if_nameindex() if not name.startswith(("lo", *CONTAINER_INTERFACES))}
    ipv4 = []
    with socket.socket(type=socket.SOCK_DGRAM) as control:
        for name in sorted(names):
            with suppress(OSError):  # It has no address.
                address, mask = (
                    IPv4Address(fcntl.ioctl(control, request, name.encode().ljust(40, b"\0"))[20:24])
                    for request in (SIOCGIFADDR, SIOCGIFNETMASK)
                )
                ipv4 += [] if address.is_link_local else [str(IPv4Interface(f"{address}/{mask}"))]
    table = Path("/proc/net/if_inet6")
    ipv6 = sorted(
        f"{IPv6Address(int(number, 16))}/{int(prefix, 16)}"
        for number, _, prefix, scope, flags, name in map(str.split, _lines(table))
        if name in names and scope == "00" and not int(flags, 16) & TEMPORARY_OR_DEPRECATED
    )
    return ipv4[:MOST_LOCAL_ADDRESSES] + ipv6[:MOST_LOCAL_ADDRESSES]


def _lines(path: Path) -> list[str]:
    return path.read_text(errors="replace").splitlines() if path.exists() else []


def _route_table() -> list[tuple[str, IPv4Network]]:
    def address(field: str) -> IPv4Address:
        return IPv4Address(int(field, 16).to_bytes(4, sys.byteorder))

    rows = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    return [(row[0], IPv4Network(f"{address(row[1])}/{address(row[7])}")) for row in rows if row[0] != "*"]


def udp_port_is_bound(port: int) -> bool:
    """Asks /proc. A trial bind could take the port from a node that is just starting."""
    tables = Path("/proc/net").glob("udp*")
    rows = (line.split() for table in tables for line in table.read_text().splitlines()[1:])
    return any(row[1].endswith(f":{port:04X}") and row[2].endswith(":0000") for row in rows)


def folder(path: Path) -> Folder:
    """A folder that does not exist yet is judged by the one that it would be made in."""
    nearest = next(candidate for candidate in (path, *path.parents) if candidate.exists())
    return Folder(
        exists=nearest == path,
        writable=nearest.is_dir() and os.access(nearest, os.W_OK),
        free_bytes=shutil.disk_usage(nearest).free,
    )


def firewall(port: int) -> Firewall | None:
    if shutil.which("ufw"):
        with suppress(CommandError):
            status = run("ufw", "status", env={**os.environ, "LC_ALL": "C", "LANGUAGE": "C"})
            if "Status: active" in status:
                rules = set(re.findall(rf"^{port}/udp\s+ALLOW( FWD)?", status, re.M))
                return Firewall(name="ufw", open=rules == {"", " FWD"})
    if shutil.which("firewall-cmd") and succeeds("firewall-cmd", "--state"):
        query = ("firewall-cmd", f"--query-port={port}/udp")
        return Firewall(name="firewalld", open=succeeds(*query) and succeeds(*query, "--permanent"))
    return None
