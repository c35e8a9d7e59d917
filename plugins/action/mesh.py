"""Calls the mesh module, and records the keys that it has made."""

from __future__ import annotations

from ..module_utils.contract.mesh import Keys
from ..module_utils.contract.messages import Empty
from ..plugin_utils.adapter.action import Action, Arguments, Result


class ActionModule(Action):
    def perform(self, args: Arguments) -> Result:
        if args.get("state") == "absent":
            return self.call("mesh", Empty, **args)
        keys = self.call("mesh", Keys, **args)
        self.record.note_keys(self.host, keys)
        return keys
