"""Kills the controller and its workers, once in each task: when the first host has finished it."""

import os
import signal
from pathlib import Path

from ansible.plugins.callback import CallbackBase


class CallbackModule(CallbackBase):
    CALLBACK_VERSION = 2.0
    CALLBACK_TYPE = "aggregate"
    CALLBACK_NAME = "crash"

    def v2_runner_on_ok(self, result):
        record, task = Path(os.environ["CRASH_RECORD"]), result._task.get_name()
        wanted = result.is_changed() or os.environ["CRASH_IN"] == "every task"
        if wanted and task not in record.read_text().splitlines():
            record.write_text(f"{record.read_text()}{task}\n")
            for pid in [*Path(f"/proc/self/task/{os.getpid()}/children").read_text().split(), os.getpid()]:
                os.kill(int(pid), signal.SIGKILL)
