"""Remove runs and datasets from a host."""

from __future__ import annotations

DOCUMENTATION = r"""
module: clean
short_description: Remove ended runs and datasets from a host
description:
  - Also removes the versions of other datasets that no job needs. It works without a node.
  - It fails, and leaves the run or the dataset, if a job has begun to use that since the plan was made.
extends_documentation_fragment: wiretrain.fleet.common
attributes:
  check_mode: {description: Removes nothing., support: full}
  diff_mode: {description: The plan has shown what goes., support: none}
options:
  data_dir: {description: The mesh's data folder on the host., type: str, required: true}
  runs: {description: "The id of each run to remove, with that of its last launch.", type: dict, default: {}}
  datasets: {description: The names of the datasets to remove., type: list, elements: str, default: []}
"""

EXAMPLES = r"""
- name: Remove a dataset
  wiretrain.fleet.clean: {name: wiretrain, data_dir: /var/lib/wiretrain/wiretrain/data, datasets: [text]}
"""

RETURN = r"""
changed: {description: Always. The plan calls it only where something goes., returned: success, type: bool}
"""

from pathlib import Path

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.contract.state import DataDir, StateDir
from ..module_utils.host import cleaning
from ..module_utils.host.module import Result, locked, run_module

OPTIONS = {
    "data_dir": {"type": "str", "required": True},
    "runs": {"type": "dict", "default": {}},
    "datasets": {"type": "list", "elements": "str", "default": []},
}


def converge(module: AnsibleModule, state: StateDir) -> Result:
    data = DataDir(Path(module.params["data_dir"]))
    if not module.check_mode:
        with locked(state, check_mode=False):
            cleaning.remove_runs(state, data, module.params["runs"])
            cleaning.remove_datasets(state, data, module.params["datasets"])
    return {"changed": True}


if __name__ == "__main__":
    run_module(OPTIONS, converge)
