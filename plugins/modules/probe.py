"""Have a node run one of the doctor's tests."""

from __future__ import annotations

DOCUMENTATION = r"""
module: probe
short_description: Have a node test its links, their bandwidth or an all-reduce
description:
  - Passes a request from the planner to the node's supervisor, and returns its answer. Changes nothing.
extends_documentation_fragment: [wiretrain.fleet.common, wiretrain.fleet.common.read_only]
options:
  test:
    description: V(links) also imports torch in the node, to read its versions and count its GPUs.
    type: str
    choices: [links, bandwidth, start_collective, finish_collective]
    required: true
  request: {description: "What to test, and for how many C(seconds).", type: dict, required: true}
"""

EXAMPLES = r"""
- name: Measure a link
  wiretrain.fleet.probe: {name: wiretrain, test: bandwidth, request: {address: 10.100.10.2, seconds: 2}}
"""

RETURN = r"""
answer: {description: What the supervisor found., returned: success, type: dict}
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.contract.errors import WiretrainError
from ..module_utils.contract.messages import BANDWIDTH, FINISH_COLLECTIVE, PROBE, START_COLLECTIVE, Call
from ..module_utils.contract.schema import expect
from ..module_utils.contract.state import StateDir
from ..module_utils.host import inside, supervisor_client
from ..module_utils.host.module import Result, run_module

CALLS: dict[str, Call[Any, Any]] = {
    "links": PROBE,
    "bandwidth": BANDWIDTH,
    "start_collective": START_COLLECTIVE,
    "finish_collective": FINISH_COLLECTIVE,
}
OPTIONS = {
    "test": {"type": "str", "choices": list(CALLS), "required": True},
    "request": {"type": "dict", "required": True},
}
MARGIN_SECONDS = 120


def run_test(module: AnsibleModule, state: StateDir) -> Result:
    call = CALLS[module.params["test"]]
    request = expect(call.request, module.params["request"], "the request")
    answer = supervisor_client.ask(state, call, request, timeout=request["seconds"] + MARGIN_SECONDS)
    if answer is None:
        raise WiretrainError("its supervisor does not answer.", reason="not_provisioned")
    if call is PROBE and (node := state.node.salvage()):
        answer["software"] = inside.software(state, node["user"])
    return {"answer": answer}


if __name__ == "__main__":
    run_module(OPTIONS, run_test)
