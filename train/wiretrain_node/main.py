"""The entry point of supervisor.pyz."""

from __future__ import annotations

import sys
from importlib import import_module

# Only the one that is asked for is imported, as some stand between a launch and its first step.
PROGRAMS = {
    "supervise": ("supervisor", "main"),
    "sync": ("sync", "main"),
    "shim": ("shim", "main"),
    "exec": ("worker", "enter"),
    "mirror": ("mirror", "main"),
    "check-etcd": ("etcd", "check"),
}


def main() -> None:
    module, function = PROGRAMS[sys.argv[1]]
    getattr(import_module(f".{module}", __package__), function)()
