"""The entry point of supervisor.pyz."""

from __future__ import annotations

import sys
from importlib import import_module

# Only the one that is asked for is imported, as their start-up time delays a job's first step.
PROGRAMS = {
    "supervise": ("supervisor", "main"),
    "keep": ("workers.keeper", "main"),
    "exec": ("visits", "enter"),
    "try-out": ("visits", "try_out"),
    "sync": ("workers.sync", "main"),
    "setup": ("workers.setup", "main"),
    "shim": ("workers.shim", "main"),
    "command": ("workers.shim", "command"),
    "door": ("transport.port_forward", "main"),
    "datasets": ("transport.datasets", "main"),
    "mirror": ("checkpoints.mirror", "main"),
    "take-in": ("checkpoints.intake", "main"),
    "check-etcd": ("workers.etcd", "check"),
}


def main() -> None:
    module, function = PROGRAMS[sys.argv[1]]
    getattr(import_module(f".{module}", __package__), function)()
