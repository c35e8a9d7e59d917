"""Calls the facts module, and records its survey or why there is none."""

from __future__ import annotations

import re
from typing import Literal

from ..module_utils.contract.survey import Facts
from ..plugin_utils.adapter.action import Action, Arguments, ModuleFailed, Result, Unreachable, without
from ..plugin_utils.run.record import Absence

WINDOWS_SHELL_ERROR = re.compile("is not recognized as|The system cannot find the path specified")


class ActionModule(Action):
    def perform(self, args: Arguments) -> Result:
        try:
            facts = self.call("facts", Facts, **args.get("ask", {}), **without(args, "ask"))
        except Unreachable as error:
            self._note_failure("unreachable", str(error))
            raise
        except ModuleFailed as failure:
            self._note_failure("failed", f"{failure} {failure.result.get('module_stderr', '')}")
            raise
        if "survey" in facts:
            self.record.note_survey(self.host, facts["survey"])
        else:
            system = facts["foreign_system"].replace("Darwin", "macOS")
            self.record.note_absence(
                self.host, Absence(why="failed", system=system, message=f"it runs {system}")
            )
        return facts

    def _note_failure(self, why: Literal["unreachable", "failed"], message: str) -> None:
        system = "Windows" if WINDOWS_SHELL_ERROR.search(message) else None
        self.record.note_absence(self.host, Absence(why=why, system=system, message=message.strip()))
