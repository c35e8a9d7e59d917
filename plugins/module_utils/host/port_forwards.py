"""Gives the SSH user a Unix socket that leads to a port in the node."""

from __future__ import annotations

import os
import socket
import sys
import time
from pathlib import Path

from ..contract.errors import WiretrainError
from ..contract.nodes import PortForward
from ..contract.state import StateDir
from . import inside, machine

START_SECONDS = 15


def ensure(state: StateDir, port: int) -> PortForward:
    """A port forward lasts until the node restarts."""
    uid = (machine.login()[0] or "0").partition(":")[0]
    name = f"door-{port}-{uid}"
    if not _is_open(state.control / name):
        inside.start(state, "python3", *inside.SUPERVISOR, "door", name, str(port), uid)
        deadline = time.monotonic() + START_SECONDS
        while not _is_open(state.control / name):
            if time.monotonic() > deadline:
                raise WiretrainError("its node is from another release.", reason="other_release")
            time.sleep(0.05)
    # The state folder is closed to the SSH user, so the socket gets a second name beside it.
    for folder in (state.port_forwards.parent, state.port_forwards):
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
    (state.port_forwards / name).unlink(missing_ok=True)
    os.link(state.control / name, state.port_forwards / name)
    return PortForward(
        path=str(state.port_forwards / name),
        python=sys.executable,
        is_answered=inside.is_answered(state, port),
    )


def _is_open(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as connection:
        return connection.connect_ex(str(path)) == 0
