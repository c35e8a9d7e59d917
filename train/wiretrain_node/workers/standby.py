"""Starts torchrun, and keeps one loaded after a launch for the next.

Loading torch takes seconds, which torchrun spends before its workers can begin to spend their own.
"""

from __future__ import annotations

import json
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from . import environment
from .account import OUTSIDERS, Account
from .commands import CHANNELS

KEPT_SECONDS = 1800
# What Python, the linker or torch read as they load. A torchrun that was loaded with others will not do.
READ_EARLY = ("PYTHON", "LD_", "TORCH", "PYTORCH", "LOGLEVEL", "GLOO_", "WIRETRAIN_PACKAGES")


class Standby:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._made_for: object = None
        self._until = 0.0

    def load(self, account: Account, env: Mapping[str, str]) -> None:
        """`env` must hold no secret. It is the last launch's, as the next is likely to be the same."""
        self.dismiss()
        with suppress(OSError):
            self._process = _spawn(account, env, subprocess.DEVNULL)
            OUTSIDERS.add(self._process.pid)
            self._made_for, self._until = _traits(account, env), time.monotonic() + KEPT_SECONDS

    def expire(self) -> None:
        if time.monotonic() > self._until:
            self.dismiss()

    def dismiss(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            OUTSIDERS.discard(self._process.pid)
        self._process = None

    def start(
        self, arguments: list[str], account: Account, *, env: Mapping[str, str], output: Path
    ) -> subprocess.Popen[bytes]:
        process = self._process
        if process and process.poll() is None and self._made_for == _traits(account, env):
            self._process = None
            OUTSIDERS.discard(process.pid)
        else:
            self.dismiss()
            with output.open("ab") as stream:
                process = _spawn(account, env, stream.fileno())
        orders = {
            "arguments": arguments,
            "env": {**account.environment(), **env},
            "output": str(output),
            "events": str(CHANNELS.events),
        }
        # It reads only once torch has loaded, and a pipe holds too little for a large environment.
        threading.Thread(target=_feed, args=(process, json.dumps(orders).encode()), daemon=True).start()
        return process


def _spawn(account: Account, env: Mapping[str, str], output: int) -> subprocess.Popen[bytes]:
    return account.spawn(
        environment.in_users_python("torchrun"), env=env, output=output, feed=subprocess.PIPE
    )


def _feed(process: subprocess.Popen[bytes], orders: bytes) -> None:
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin as stream:
        stream.write(orders)


def _traits(account: Account, env: Mapping[str, str]) -> object:
    return account, account.groups(), {name: env[name] for name in env if name.startswith(READ_EARLY)}
