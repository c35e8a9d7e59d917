"""Publishes how to run a command in this host's node, for `wiretrain exec`."""

from __future__ import annotations

import shlex
from typing import Any

from ..module_utils.state import NODE_STATE, WiretrainError
from ..plugin_utils.action import Action, Result


class ActionModule(Action):
    _VALID_ARGS = frozenset({"name", "survey"})

    def perform(self, args: dict[str, Any]) -> Result:
        if self._connection.transport != "ssh":
            raise WiretrainError("it is not reached with the ssh connection. Use `docker exec` on the host.")
        if not (args["survey"]["supervisor"] and args["survey"]["node"]):
            raise WiretrainError("its node is not running. Run provision.yml.")
        option = self._connection.get_option
        ssh = [option("ssh_executable")]
        for flag, name in (("-p", "port"), ("-l", "remote_user"), ("-i", "private_key_file")):
            ssh += [flag, str(option(name))] if option(name) else []
        for name in ("ssh_common_args", "ssh_extra_args", "ssh_args"):
            ssh += shlex.split(option(name) or "")
        become = self._connection.become
        access = {
            "host": self.host,
            "ssh": [*ssh, "-o", "ControlPath=none", "-o", "LogLevel=ERROR", "--", option("host")],
            "become": f"{become.name} " if become and args["survey"]["login_user"] else "",
            "container": args["name"],
            "as_worker": [
                "python3",
                "-I",
                "-S",
                str(NODE_STATE.supervisor),
                "exec",
                args["survey"]["node"]["user"],
            ],
        }
        return {
            "ansible_stats": {"data": {"wiretrain_access": access}, "per_host": False, "aggregate": False}
        }
