"""The entry point of supervisor.pyz."""

from __future__ import annotations

import sys

from . import etcd, mirror, shim, supervisor, sync, worker


def main() -> None:
    programs = {
        "supervise": supervisor.main,
        "sync": sync.main,
        "shim": shim.main,
        "exec": worker.enter,
        "mirror": mirror.main,
        "check-etcd": etcd.check,
    }
    programs[sys.argv[1]]()
