"""Calls the facts module. It is a run's first contact, so it opens the connection that the others share."""

from __future__ import annotations

from typing import Any

from ..plugin_utils.action import Action, Result


class ActionModule(Action):
    def perform(self, args: dict[str, Any]) -> Result:
        return self.call("facts", **args.pop("ask", {}), **args)
