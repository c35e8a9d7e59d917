"""The entry point of supervisor.pyz."""

from __future__ import annotations

import sys
from importlib import import_module

# Only the one that is asked for is imported, as their start-up time delays a job's first step.
PROGRAMS = {
    "supervise": ("supervisor", "main"),
    "exec": ("visits", "enter"),
    "try-out": ("visits", "try_out"),
    "sync": ("programs.sync", "main"),
    "shim": ("programs.shim", "main"),
    "command": ("programs.shim", "command"),
    "door": ("door", "main"),
    "mirror": ("programs.mirror.server", "main"),
    "take-in": ("programs.mirror.intake", "main"),
    "check-etcd": ("programs.etcd", "check"),
}


def main() -> None:
    module, function = PROGRAMS[sys.argv[1]]
    getattr(import_module(f".{module}", __package__), function)()
