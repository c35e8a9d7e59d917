"""Publishes how to run a command in this host's node, for `wiretrain exec` and `wiretrain forward`."""

from __future__ import annotations

from ..module_utils.contract.errors import WiretrainError
from ..module_utils.contract.nodes import PortForward, entry_to
from ..module_utils.contract.published import Access
from ..module_utils.contract.schema import expect
from ..module_utils.contract.state import NODE_STATE, StateDir
from ..module_utils.contract.survey import Survey
from ..plugin_utils.adapter.action import Action, Arguments, Result, publishing
from ..plugin_utils.planner import wording


class ActionModule(Action, options=("name", "survey", "port")):
    def perform(self, args: Arguments) -> Result:
        survey = expect(Survey, args["survey"], "the survey")
        if not self.uses_ssh:
            raise WiretrainError("it is not reached with the ssh connection. Use `docker exec` on the host.")
        if not (survey["supervisor"] and survey["node"]):
            raise WiretrainError(wording.node_is_down())
        script = StateDir.of(args["name"]).entry if survey["pod"] else None
        access = Access(
            ssh=self.ssh_command("-o", "ControlPath=none", "-o", "LogLevel=ERROR"),
            become=f"{self.become_method} " if self.become_method and survey["login_user"] else "",
            enter=entry_to(args["name"], script),
            enter_with_terminal=entry_to(args["name"], script, terminal=True),
            as_worker=["python3", "-I", "-S", str(NODE_STATE.supervisor), "exec", survey["node"]["user"]],
            port_forward=self.call("port_forward", PortForward, name=args["name"], port=args["port"])
            if args.get("port")
            else None,
        )
        return publishing({"wiretrain_access": {self.host: access}}, merges=True)
