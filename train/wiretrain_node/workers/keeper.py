"""Does on a pod what Docker does for a node: restarts the supervisor, and ends all that it has left."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import sys
import time

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA, NODE_STATE

from .account import adopt_orphans, children, forbid_new_privileges

PAUSE_SECONDS = 1


def main() -> None:
    adopt_orphans()
    forbid_new_privileges()
    signal.signal(signal.SIGTERM, _leave)
    if NODE_DATA.holder.exists():
        fcntl.flock(os.open(NODE_DATA.holder, os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
    while True:
        subprocess.call([sys.executable, "-I", "-S", str(NODE_STATE.supervisor), "supervise"])
        _end_descendants()
        time.sleep(PAUSE_SECONDS)


def _leave(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _end_descendants()
    os._exit(0)


def _end_descendants() -> None:
    """The children of each that ends become ours."""
    while found := children():
        for pid in found:
            os.kill(pid, signal.SIGKILL)
        for pid in found:
            os.waitpid(pid, 0)
