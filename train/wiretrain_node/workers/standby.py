"""Starts torchrun, and keeps the next one loaded, with its warm workers. Loading torch takes seconds."""

from __future__ import annotations

import math
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import CHANNELS

from . import environment, warm
from .account import OUTSIDERS, Account
from .commands import Program

KEPT_SECONDS = 1800


class Standby:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._made_for: object = None
        self._until = math.inf

    def load(self, account: Account, env: Mapping[str, str]) -> None:
        """`env` holds no secret, and nothing that is particular to one launch or attempt."""
        self._until = time.monotonic() + KEPT_SECONDS
        with suppress(OSError):  # The attempt that needs it will name the cause.
            self._loaded(account, env)

    def expire(self) -> None:
        """Between launches."""
        if time.monotonic() > self._until:
            self.dismiss()

    def dismiss(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            OUTSIDERS.discard(self._process.pid)
        self._process = None

    def start(
        self, program: Program, account: Account, *, early: Mapping[str, str], env: Mapping[str, str]
    ) -> subprocess.Popen[bytes]:
        """`early` is the part of `env` that `load` may have been given."""
        process, self._process = self._loaded(account, early), None
        OUTSIDERS.discard(process.pid)
        orders = {
            "arguments": program.command,
            "gpus": program.gpus,
            "env": {**account.environment(), **env},
            "output": str(CHANNELS.output(program.name)),
            "events": str(CHANNELS.events),
        }
        warm.give(process.stdin, orders)
        return process

    def _loaded(self, account: Account, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        traits = account, account.groups(), env
        if not (self._process and self._process.poll() is None and self._made_for == traits):
            self.dismiss()
            command = environment.in_users_python("torchrun")
            self._process = account.spawn(command, env=env, output=subprocess.DEVNULL, feed=subprocess.PIPE)
            self._made_for = traits
            OUTSIDERS.add(self._process.pid)
        return self._process
