"""Calls the probe module, and records its answer for the doctor."""

from __future__ import annotations

from ..module_utils.contract.messages import BandwidthRequest, Rates, Reduced, Status
from ..module_utils.contract.schema import expect, validate
from ..plugin_utils.adapter.action import Action, Arguments, ModuleFailed, Result, Unreachable


class ActionModule(Action):
    def perform(self, args: Arguments) -> Result:
        test, record = args.get("test"), self.record
        if test == "bandwidth":  # It counts as stalled, unless an answer comes.
            request = expect(BandwidthRequest, args.get("request"), "the request")
            record.note_rates(self.host, request["address"], {"out": None, "in": None})
        try:
            result = self.call("probe", dict[str, object], **args)
        except (ModuleFailed, Unreachable) as error:
            if test in ("links", "finish_collective"):
                record.test_errors[self.host].write(str(error))
            raise
        if test == "links":
            record.examined[self.host].write(validate(Status, result["answer"]))
        elif test == "bandwidth":
            record.note_rates(self.host, request["address"], validate(Rates, result["answer"]))
        elif test == "finish_collective":
            record.reduced[self.host].write(validate(Reduced, result["answer"]))
        return result
