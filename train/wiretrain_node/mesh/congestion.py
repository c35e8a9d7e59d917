"""Chooses TCP's congestion control for each peer.

CUBIC is the faster on a short, clean path. It takes each lost packet for congestion, though, and on a long
path it recovers so slowly that BBR carries several times as much.
"""

from __future__ import annotations

from functools import cache

from . import system

NEAR_SECONDS = 0.005
SPARE_TABLE = "250"  # A routing table that no traffic uses.


def choose(setting: str, *, rtt: float | None) -> str | None:
    """None leaves the host's own. `rtt` is None where it is not known, as through a relay."""
    if setting == "auto":
        return "cubic" if rtt is not None and rtt < NEAR_SECONDS else "bbr"
    return None if setting == "host" else setting


@cache
def is_available(name: str) -> bool:
    """Asked of a route, which loads the kernel's module and may use what a container's sysctl may not."""
    return system.succeeds(
        "ip", "route", "replace", "blackhole", "default", "table", SPARE_TABLE, "congctl", name
    )
