"""Calls the facts module, and records its survey or why there is none."""

from __future__ import annotations

import re
from typing import Literal

from ..module_utils.contract.errors import WiretrainError
from ..module_utils.contract.survey import Facts
from ..plugin_utils.adapter import openssh
from ..plugin_utils.adapter.action import (
    Action,
    Arguments,
    CannotBecome,
    ModuleFailed,
    Result,
    Unreachable,
    without,
)
from ..plugin_utils.planner import logins
from ..plugin_utils.run.record import Absence

WINDOWS_SHELL_ERROR = re.compile("is not recognized as|The system cannot find the path specified")
OUTPUTS = ("msg", "module_stderr", "module_stdout")


class ActionModule(Action):
    def perform(self, args: Arguments) -> Result:
        try:
            facts = self.call("facts", Facts, **args.get("ask", {}), **without(args, "ask"))
        except Unreachable as error:
            raise Unreachable(self._note_failure("unreachable", str(error))) from None
        except ModuleFailed as failure:
            said = " ".join(str(failure.result.get(key) or "").strip() for key in OUTPUTS)
            message = self._note_failure("failed", said)
            if logins.remedy(said):
                raise WiretrainError(message) from failure
            raise
        except CannotBecome as error:
            raise WiretrainError(self._note_failure("failed", str(error))) from error
        if "survey" in facts:
            if (pod := facts["survey"]["pod"]) and self.uses_ssh:
                pod["ssh_port"] = openssh.port(self.ssh_command())
            self.record.note_survey(self.host, facts["survey"])
        else:
            system = facts["foreign_system"].replace("Darwin", "macOS")
            self.record.note_absence(
                self.host, Absence(why="failed", system=system, message=f"it runs {system}")
            )
        return {**facts, "ssh_extra_args": self.ssh_extra_args}

    def _note_failure(self, why: Literal["unreachable", "failed"], error: str) -> str:
        """Return the error with its remedy."""
        message = "\n".join(filter(None, [error.strip(), logins.remedy(error)]))
        system = "Windows" if WINDOWS_SHELL_ERROR.search(error) else None
        self.record.note_absence(self.host, Absence(why=why, system=system, message=message))
        return message
