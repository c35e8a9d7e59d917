"""Reads what a host is and has. Changes nothing."""

from __future__ import annotations

import csv
import fcntl
import os
import platform
import pwd
import re
import shutil
import socket
import sys
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address
from pathlib import Path

from ..commands import CommandError, run, succeeds
from ..contract.files import digest_of
from ..contract.survey import Firewall, Folder, Gpu

CAP_NET_ADMIN, CAP_SYS_ADMIN = 12, 21
CONTAINER_INTERFACES = ("docker", "br-", "veth", "virbr", "cni")
NARROWEST_DEFAULT_ROUTE = 7  # VPNs claim all traffic with routes such as 0.0.0.0/1.
SIOCGIFADDR, SIOCGIFNETMASK = 0x8915, 0x891B
TEMPORARY_OR_DEPRECATED = 0x21
MOST_LOCAL_ADDRESSES = 4


def identity() -> str:
    """Tells whether two inventory names are one machine.

    The machine id would not do, as clones share it, nor the boot id alone, as containers share it.
    """
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return digest_of([boot, os.readlink("/proc/self/ns/net")])


def distribution() -> str:
    """The first word of ID, or of ID_LIKE, that tells which repositories fit."""
    release = Path("/etc/os-release")
    text = release.read_text() if release.exists() else ""
    words = [
        word
        for key in ("ID", "ID_LIKE")
        for line in re.findall(rf"^{key}=(.*)", text, re.M)
        for word in re.findall(r"\w+", line)
    ]
    return next((word for word in words if word in ("debian", "ubuntu", "rhel", "fedora")), platform.system())


def can_run_containers() -> bool:
    bounding = re.findall(r"CapBnd:\s*(\w+)", Path("/proc/self/status").read_text())[0]
    return all(int(bounding, 16) >> bit & 1 for bit in (CAP_NET_ADMIN, CAP_SYS_ADMIN))


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def login_user() -> str | None:
    """`uid:gid` of the SSH user, unless that is root."""
    account = pwd.getpwnam(os.environ.get("SUDO_USER") or os.environ.get("DOAS_USER") or "root")
    return f"{account.pw_uid}:{account.pw_gid}" if account.pw_uid else None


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
    return path.read_text().splitlines() if path.exists() else []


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


def gpus() -> tuple[list[Gpu], str | None]:
    """The GPUs, and why there are none."""
    if shutil.which("nvidia-smi") is None:
        return [], "nvidia-smi is not installed"
    try:
        text = run("nvidia-smi", "--query-gpu=index,uuid,name,driver_version", "--format=csv,noheader")
    except CommandError as error:
        return [], str(error)
    minors: dict[str, str] = {}
    for path in Path("/proc/driver/nvidia/gpus").glob("*/information"):
        minors.update(re.findall(r"GPU UUID:\s*(\S+).*Device Minor:\s*(\d+)", path.read_text(), re.S))
    found = [
        Gpu(index=int(index), uuid=uuid, name=name, driver=driver, minor=int(minors.get(uuid, index)))
        for index, uuid, name, driver in csv.reader(text.splitlines(), skipinitialspace=True)
    ]
    return found, None if found else "nvidia-smi lists no GPU"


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
