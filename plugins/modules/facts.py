"""Read a host's state."""

from __future__ import annotations

DOCUMENTATION = r"""
module: facts
short_description: Read all that the planner needs to know about a host
description:
  - Reads the host's hardware, routes, engine, public key, member table, node and job. Changes nothing.
  - With O(probe), the node also tests its links to the given peers with a short bulk TCP transfer.
extends_documentation_fragment: [wiretrain.fleet.common, wiretrain.fleet.common.read_only]
options:
  ask: {description: The options below as one mapping from the planner., type: dict}
  port: {description: The UDP port that the node should publish., type: int, required: true}
  image: {description: The image to look for., type: str, required: true}
  runtime: {description: The host's C(node_runtime)., type: str, default: auto}
  data_dir: {description: Where jobs should lie on the host., type: str}
  volumes: {description: Host folders to look at., type: list, elements: str, default: []}
  job_name: {description: The job whose runs to report., type: str, required: true}
  folder: {description: "The controller's, as C(machine:path).", type: str}
  usage: {description: Also measure what takes room., type: bool, default: false}
  code: {description: The digest of a job's code to look for., type: str}
  probe: {description: "Peers to test, as host name to mesh address.", type: dict}
  peers: {description: "Without O(probe), members to test once.", type: list, elements: str}
  inventory:
    description: The run's hosts. If given, the mesh's other members are asked what they hold of the job.
    type: list
    elements: str
  check_node: {description: Also check the node against its last spec., type: bool, default: false}
  history: {description: Also list all launches and runs., type: bool, default: false}
  health: {description: Also read the GPUs' sensors., type: bool, default: false}
  probe_seconds: {description: How long a link may take to come up., type: int, default: 30}
"""

EXAMPLES = r"""
- name: Read the host
  wiretrain.fleet.facts: {name: wiretrain, port: 51820, image: my/image:1, job_name: default}
"""

RETURN = r"""
survey: {description: What was found. It holds no private key., returned: on Linux, type: dict}
ssh_extra_args: {description: As the actions use them for other modules., returned: success, type: str}
foreign_system: {description: What the host runs instead of Linux., returned: elsewhere, type: str}
"""

import platform

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.contract.state import StateDir
from ..module_utils.contract.survey import Facts
from ..module_utils.host import survey
from ..module_utils.host.module import Result, run_module

OPTIONS = {
    "port": {"type": "int", "required": True},
    "image": {"type": "str", "required": True},
    "runtime": {"type": "str", "default": "auto"},
    "data_dir": {"type": "str"},
    "volumes": {"type": "list", "elements": "str", "default": []},
    "job_name": {"type": "str", "required": True},
    "folder": {"type": "str"},
    "usage": {"type": "bool", "default": False},
    "code": {"type": "str"},
    "probe": {"type": "dict"},
    "peers": {"type": "list", "elements": "str"},
    "inventory": {"type": "list", "elements": "str"},
    "check_node": {"type": "bool", "default": False},
    "history": {"type": "bool", "default": False},
    "health": {"type": "bool", "default": False},
    "probe_seconds": {"type": "int", "default": 30},
}


def read(module: AnsibleModule, state: StateDir) -> Result:
    if platform.system() != "Linux":
        return Facts(foreign_system=platform.system())
    return Facts(survey=survey.take(state, **{key: module.params[key] for key in OPTIONS}))


if __name__ == "__main__":
    run_module(OPTIONS, read)
