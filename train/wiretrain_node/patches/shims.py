"""Starts the workers' shims ahead of time, and gives them to torchrun in place of new ones."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

_waiting: list[subprocess.Popen[bytes]] = []


def start(command: Sequence[str], count: int) -> None:
    """As torchrun would. One whose input ends without orders ends too."""
    for _ in range(count):
        _waiting.append(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))


def hand_over(
    popen: Callable[..., object], handler: object, args: Sequence[str], env: Mapping[str, str]
) -> object:
    shim = _waiting.pop() if _waiting else None
    if shim and shim.stdin and shim.args == list(args):
        with suppress(BrokenPipeError):
            with shim.stdin as stream:
                stream.write(json.dumps({"env": env, "output": os.readlink("/proc/self/fd/2")}).encode())
            return shim
    return popen(handler, args, env)
