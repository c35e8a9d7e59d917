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
    description:
      - V(compared) lists what the node has of that name.
      - V(staged) makes room for the new version, and V(whole) checks and seals what has arrived there.
      - V(published) makes it the version that later launches get.
    type: str
    choices: [compared, staged, uploaded, whole, copying, followed, published]
    required: true
  source: {description: "For V(copying), the mesh address of a node that has it.", type: str}
"""

EXAMPLES = r"""
- name: Copy it from a peer
  wiretrain.fleet.dataset:
    {name: wiretrain, dataset: "{{ push_plan.dataset }}", state: copying, source: 10.100.10.1}
"""

RETURN = r"""
sent_files: {description: How many files it lacked., returned: at the end of a transfer, type: int}
"""

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.contract.datasets import PORT, Dataset, Staging
from ..module_utils.contract.schema import expect
from ..module_utils.contract.state import StateDir
from ..module_utils.host import datasets, launches, port_forwards
from ..module_utils.host.module import Result, run_module

OPTIONS = {
    "dataset": {"type": "dict", "required": True},
    "state": {
        "type": "str",
        "choices": ["compared", "staged", "whole", "copying", "followed", "published"],
        "required": True,
    },
    "source": {"type": "str"},
}


def converge(module: AnsibleModule, state: StateDir) -> Result:
    params, dataset = module.params, expect(Dataset, module.params["dataset"], "the dataset")
    if params["state"] == "compared":
        return datasets.inventory(launches.data_dir(state), dataset)
    if module.check_mode:
        return {}
    if params["state"] in ("staged", "copying"):
        datasets.serve(state)
    if params["state"] == "staged":
        bases = datasets.stage(state, dataset)
        return Staging(bases=bases, port_forward=port_forwards.ensure(state, PORT))
    if params["state"] == "copying":
        datasets.start_copy(state, dataset, source=params["source"])
    if params["state"] in ("copying", "followed"):
        return datasets.follow_copy(state, dataset)
    (datasets.seal if params["state"] == "whole" else datasets.publish)(state, dataset)
    return {}


if __name__ == "__main__":
    run_module(OPTIONS, converge)
