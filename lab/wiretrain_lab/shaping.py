"""Slowing a machine's link down, from inside the machine."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .link import Link
from .machine import Machine
from .network import MAX_MTU

RELAY = Path(__file__).with_name("relay.py")
RELAY_MAC = "02:00:00:00:00:01"
BURST_SECONDS = 0.01
QUEUE_MS = 100
EVERYTHING = "match u32 0 0"


@contextmanager
def slowed(machine: Machine, device: str, link: Link) -> Iterator[None]:
    """Give both directions of the device the link's rate and delay."""
    with ExitStack() as undo:

        def change(script: str, reverse: str) -> None:
            undo.enter_context(machine.changed(script, reverse))

        # Only what leaves a device can queue, so what arrives takes a detour out of slow-ingress.
        if link.delay_ms:  # Not with netem, which some kernels lack.
            change(
                f"tc qdisc add dev {device} clsact; {_tap(device, 'ingress')}; {_tap(device, 'egress')}",
                f"tc qdisc del dev {device} clsact; ip link del slow-ingress; ip link del slow-egress",
            )
            machine.run(_relays(device, link.delay_ms / 1000), input=RELAY.read_bytes())
        elif link.mbit:
            change(
                f"tc qdisc add dev {device} clsact; ip link add slow-ingress mtu {MAX_MTU} up type ifb\n"
                + _detour(device, "ingress"),
                f"tc qdisc del dev {device} clsact; ip link del slow-ingress",
            )
        if link.mbit:
            change(
                f"{_limit(device, link.mbit)}; {_limit('slow-ingress', link.mbit)}",
                f"tc qdisc del dev {device} root",
            )
        yield


def _limit(device: str, mbit: float) -> str:
    bits = round(mbit * 1e6)
    burst = max(round(bits / 8 * BURST_SECONDS), 2 * MAX_MTU)
    return f"tc qdisc add dev {device} root tbf rate {bits}bit burst {burst} latency {QUEUE_MS}ms"


def _detour(device: str, direction: str) -> str:
    redirect = f"action mirred egress redirect dev slow-{direction}"
    return f"tc filter add dev {device} {direction} prio 2 u32 {EVERYTHING} {redirect}"


def _tap(device: str, direction: str) -> str:
    tap = f"slow-{direction}"
    # With another MAC address than the device's, the tap would label what comes back as meant for others.
    return f"""
        ip tuntap add {tap} mode tap
        ip link set {tap} address "$(cat /sys/class/net/{device}/address)" mtu {MAX_MTU} txqueuelen 10000
        ip link set {tap} arp off up
        tc qdisc add dev {tap} clsact
        tc filter add dev {tap} ingress u32 {EVERYTHING} action mirred {direction} redirect dev {device}
    """.strip()


def _relays(device: str, delay: float) -> str:
    # A frame that is back from the relay must not take the detour again. One that leaves is known by the tap
    # it came from. The kernel forgets that of one that arrives, which is known by its source instead.
    return f"""
        set -e
        relay=$(cat)
        python3 -c "$relay" slow-egress {delay}
        python3 -c "$relay" slow-ingress {delay} {RELAY_MAC}
        tc filter add dev {device} egress prio 1 u32 {EVERYTHING} indev slow-egress flowid 1:1
        tc filter add dev {device} ingress prio 1 u32 match ether src {RELAY_MAC} flowid 1:1
        {_detour(device, "egress")}
        {_detour(device, "ingress")}
    """
