"""What the action plugins have in common."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ansible.plugins.action import ActionBase
from ansible.utils.vars import transform_to_native_types

from ..module_utils.state import WiretrainError
from .inventory import Inventory
from .planner.settings import Settings

# Without these, a host that vanishes in mid-call hangs the run. The user's own values come first and win.
KEEPALIVE = " -o ServerAliveInterval=10 -o ServerAliveCountMax=3"

Result = dict[str, Any]


class ModuleFailed(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


class Action(ActionBase):
    task_vars: dict[str, Any]

    def perform(self, args: dict[str, Any]) -> Result:
        raise NotImplementedError

    def run(self, tmp: None = None, task_vars: dict[str, Any] | None = None) -> Result:
        super().run(tmp, task_vars)
        self.task_vars = task_vars or {}
        if self._connection.transport == "ssh":
            extra = self._connection.get_option("ssh_extra_args") or ""
            self._connection.set_option("ssh_extra_args", extra + KEEPALIVE)
        try:
            return {"changed": False, **self.perform(transform_to_native_types(self._task.args))}
        except ModuleFailed as failure:
            return failure.result
        except (WiretrainError, OSError) as error:
            return {"failed": True, "msg": str(error)}
        finally:
            self._remove_tmp_path(self._connection._shell.tmpdir)

    @property
    def host(self) -> str:
        return str(self.task_vars["inventory_hostname"])

    def own_settings(self) -> Settings:
        """Secrets are read here, so that they are never a task's argument or result."""
        return Inventory(self.task_vars, self._templar).settings(self.host)

    def call(self, module: str, **args: Any) -> Result:
        result: Result = self._execute_module(f"wiretrain.fleet.{module}", args, task_vars=self.task_vars)
        result.pop("invocation", None)
        if result.get("failed"):
            raise ModuleFailed(result)
        return result

    def remote_file(self, name: str) -> str:
        """A path in the SSH user's temporary folder, which is removed when the action ends."""
        shell = self._connection._shell
        return str(shell.join_path(shell.tmpdir or self._make_tmp_path(), name))

    def send(self, path: Path) -> str:
        return str(self._transfer_file(str(path), self.remote_file(path.name)))


def seal(secrets: Mapping[str, str | None]) -> str | None:
    return base64.b64encode(json.dumps(secrets).encode()).decode() if secrets else None
