"""IPv6 for a host and for its Docker engine."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import IPv6Network

from .machine import Machine

SUBNET = IPv6Network("fd77:6972:6574::/64")
ENGINE_SETTINGS = "/etc/docker/daemon.json"


@contextmanager
def addressed(machine: Machine, device: str) -> Iterator[str]:
    address = f"{SUBNET.network_address}{machine.address.rpartition('.')[2]}"
    switch = f"net.ipv6.conf.{device}.disable_ipv6"
    before = machine.run(f"sysctl --values {switch}").stdout.strip()
    on_link = f"{address}/{SUBNET.prefixlen} dev {device}"
    # Without duplicate detection, no address is held back for its first second.
    change = f"sysctl net.ipv6.conf.{device}.accept_dad=0 {switch}=0; ip address add {on_link} nodad"
    with machine.changed(change, f"ip address flush to {on_link}; sysctl {switch}={before}"):
        yield address


@contextmanager
def engine_rules(machine: Machine) -> Iterator[None]:
    """Have the engine manage ip6tables, as Docker does by default from version 27."""
    settings = machine.run(f"cat {ENGINE_SETTINGS}").stdout
    rules = machine.run("ip6tables-save").stdout
    machine.put(ENGINE_SETTINGS, json.dumps(json.loads(settings) | {"experimental": True, "ip6tables": True}))
    # An engine that cannot listen on ::1 publishes no port over IPv6.
    switch = "net.ipv6.conf.lo.disable_ipv6"
    before = machine.run(f"sysctl --values {switch}").stdout.strip()
    try:
        machine.run(f"sysctl {switch}=0 && service docker restart")
        yield
    finally:
        machine.put(ENGINE_SETTINGS, settings)
        machine.run(f"sysctl {switch}={before}")
        # The engine leaves its rules behind.
        machine.run("service docker restart && nft flush ruleset ip6 && ip6tables-restore", input=rules)
