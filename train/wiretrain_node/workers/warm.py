"""The shim's side of a warm worker. patches/warm/worker.py is the other."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import Brief

WANTED = "WIRETRAIN_WARM"
ACCEPTED = b"\0"


class WarmWorker:
    def __init__(self, wanted: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-u", (worker := json.loads(wanted))["script"]],
            cwd=worker["folder"],
            env={**os.environ, **worker["env"], "WIRETRAIN_WARM_WORKER": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()

    def run(self, brief: Brief, env: Mapping[str, str], output: Path) -> int | None:
        """The script's status, or None if it has to start cold."""
        assert self._process.stdout
        orders = {"command": brief["command"], "folder": brief["folder"], "env": env, "output": str(output)}
        give(self._process.stdin, orders)
        if ACCEPTED not in iter(partial(self._process.stdout.read, 1), b""):
            self.dismiss()
            return None
        return self._process.wait()


def give(stream: IO[bytes] | None, orders: Mapping[str, object]) -> None:
    """A process reads its orders only once torch has loaded, and a pipe holds too little for them."""

    def write() -> None:
        assert stream
        with suppress(BrokenPipeError), stream:
            stream.write(json.dumps(orders).encode())

    threading.Thread(target=write, daemon=True).start()
