"""Take a dataset into a node."""

from __future__ import annotations

DOCUMENTATION = r"""
module: dataset
short_description: Take a dataset into a node, from the controller or from another node
description:
  - The action plugin of the same name adds V(uploaded), for which it runs rsync on the controller, and
    follows a V(copying) to its end.
extends_documentation_fragment: wiretrain.fleet.common
attributes:
  check_mode: {description: Sends nothing., support: partial}
  diff_mode: {description: Has nothing to show., support: none}
options:
  dataset: {description: The planner's dataset., type: dict, required: true}
  state:
    description: V(prepared) starts rsync's daemon, and V(unfinished) and V(whole) mark the node's copy.
    type: str
    choices: [prepared, unfinished, uploaded, whole, copying, followed]
    required: true
  source: {description: "For V(copying), the mesh address of a node that has it.", type: str}
  checksum: {description: Compare the contents of files that are there already., type: bool, default: true}
"""

EXAMPLES = r"""
- name: Copy it from a peer
  wiretrain.fleet.dataset:
    {name: wiretrain, dataset: "{{ push_plan.dataset }}", state: copying, source: 10.100.10.1}
"""

RETURN = r"""
held_bytes: {description: How much of that name the node has., returned: when prepared, type: int}
sent_files: {description: How many files it lacked., returned: at the end of a transfer, type: int}
"""

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.contract.datasets import Dataset
from ..module_utils.contract.schema import expect
from ..module_utils.contract.state import StateDir
from ..module_utils.host import datasets
from ..module_utils.host.module import Result, run_module

OPTIONS = {
    "dataset": {"type": "dict", "required": True},
    "state": {
        "type": "str",
        "choices": ["prepared", "unfinished", "whole", "copying", "followed"],
        "required": True,
    },
    "source": {"type": "str"},
    "checksum": {"type": "bool", "default": True},
}


def converge(module: AnsibleModule, state: StateDir) -> Result:
    params, dataset = module.params, expect(Dataset, module.params["dataset"], "the dataset")
    if module.check_mode:
        return {}
    if params["state"] == "prepared":
        return datasets.prepare(state, dataset["name"])
    if params["state"] != "followed":
        datasets.mark(state, dataset, is_whole=params["state"] == "whole")
    if params["state"] == "copying":
        datasets.start_copy(state, dataset, source=params["source"], checksum=params["checksum"])
    return datasets.follow_copy(state, dataset) if params["state"] in ("copying", "followed") else {}


if __name__ == "__main__":
    run_module(OPTIONS, converge)
