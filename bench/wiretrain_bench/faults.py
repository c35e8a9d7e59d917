"""What the benchmarks do to a running job."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable

from wiretrain_lab import Host

AWAY_SECONDS = 60


def signal_workers(host: Host, name: str, script: str) -> None:
    """The image has no pkill. A worker is a Python with -u."""
    found = f"grep -lzxe '[-]u' $(grep -lae '{script}' /proc/[0-9]*/cmdline) /dev/null | cut -d/ -f3"
    host.run(f"docker exec wiretrain sh -c {shlex.quote(f'kill -{name} $({found})')}", check=False)


def unplug(host: Host, _: str) -> None:
    with host.unplugged():
        time.sleep(AWAY_SECONDS)


def freeze(host: Host, _: str) -> None:
    with host.changed("docker pause wiretrain", "docker unpause wiretrain"):
        time.sleep(AWAY_SECONDS)


def restart_node(host: Host, _: str) -> None:
    host.run("docker restart --time=0 wiretrain")


def hang(host: Host, _: str) -> None:
    host.run("docker exec wiretrain touch /job/home/hang")


# Each takes a host and the name of the job's script.
KINDS: dict[str, Callable[[Host, str], None]] = {
    "a worker is killed": lambda host, script: signal_workers(host, "KILL", script),
    "a worker is stopped": lambda host, script: signal_workers(host, "STOP", script),
    "a worker hangs": hang,
    "a node restarts": restart_node,
    "a host is unplugged for a minute": unplug,
    "a host is frozen for a minute": freeze,
}
