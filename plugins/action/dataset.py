"""Uploads a dataset to one node, or follows a node's copy from another, and shows how far it has come."""

from __future__ import annotations

import time

from ..module_utils.contract.datasets import Dataset, Inventory, Staging, Transfer
from ..module_utils.contract.messages import Empty
from ..module_utils.contract.schema import expect
from ..plugin_utils.adapter import events
from ..plugin_utils.adapter.action import Action, Arguments, Result
from ..plugin_utils.planner import spreading
from ..plugin_utils.transfer import upload

QUIET_SECONDS = 30  # Between lines of progress, where they cannot be redrawn.


class ActionModule(Action, options=("name", "dataset", "state", "source")):
    def perform(self, args: Arguments) -> Result:
        dataset = expect(Dataset, args["dataset"], "the dataset")
        common = {"name": args["name"], "dataset": dataset}
        if args["state"] == "compared":
            held = self.call_in_bulk("dataset", Inventory, {}, **args)
            room = spreading.compare(self.record.contents.read()["files"], held)
            self.record.rooms[self.host].write(room)
            return {"changed": self.check_mode and bool(room["missing_bytes"] or room["deleted_count"])}
        if args["state"] == "published":
            self.call("dataset", Empty, **args)
            sent, room = self.record.transfers[self.host].read(), self.record.rooms[self.host].read()
            return {"changed": bool(sent["sent_files"] or room["deleted_count"])}
        self._shown_at = time.monotonic()
        if args["state"] == "uploaded":
            staging = self.call("dataset", Staging, **common, state="staged")
            ssh = self.ssh_command("-o", "ControlPath=none", "-o", "BatchMode=yes") if self.uses_ssh else None
            transfer = upload.send(dataset, self.record.contents.read(), staging, ssh, show=self._show)
            self.call("dataset", Empty, **common, state="whole")
        else:
            transfer = self.call("dataset", Transfer, **args)
            while transfer["sent_files"] is None:
                self._show(transfer["progress"])
                transfer = self.call("dataset", Transfer, **common, state="followed")
        events.draw(self.host, {})
        self.record.transfers[self.host].write(transfer)
        return {**transfer, "changed": bool(transfer["sent_files"])}

    def _show(self, progress: str) -> None:
        if events.redraws():
            events.draw(self.host, {"push": progress})
        elif time.monotonic() - self._shown_at > QUIET_SECONDS:
            self._shown_at = time.monotonic()
            events.say(f"{self.host}: {progress}")
