"""Manage a host's container."""

from __future__ import annotations

DOCUMENTATION = r"""
module: node
short_description: Manage a host's image, bridge network, container and supervisor
description:
  - Layers the tunnel's tools on the image and runs one container with C(NET_ADMIN) and one UDP port.
  - Replaces a container that differs from O(spec) in any way, but not under a running job unless the
    spec allows it. It first tries the new one beside the old.
  - On a pod, it runs the supervisor without a container.
  - The action plugin of the same name supplies O(supervisor), O(login) and O(archive).
extends_documentation_fragment: wiretrain.fleet.common
attributes:
  check_mode: {description: Pulls and builds nothing., support: full}
  diff_mode: {description: Shows each setting that differs., support: full}
options:
  state:
    description: V(absent) keeps the jobs' output and logs; V(purged) deletes them as well.
    type: str
    choices: [present, absent, purged]
    default: present
  spec:
    description: The planner's node. Removal reads only C(data_dir) and C(hostname).
    type: dict
    required: true
  image_digest: {description: "Of the host's copy of the image, to compare with the controller's.", type: str}
  supervisor: {description: The supervisor's zip application in base64., type: str}
  login: {description: The registry login as JSON in base64., type: str}
  archive: {description: A file on the host from which to load the image., type: str}
"""

EXAMPLES = r"""
- name: Run the node
  wiretrain.fleet.node:
    name: wiretrain
    spec: "{{ wiretrain_hosts.nodes[inventory_hostname] }}"
"""

RETURN = r"""
changes: {description: The settings that were changed., returned: success, type: list, elements: str}
notices: {description: What falls short of the spec., returned: success, type: list, elements: str}
"""

import base64

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.contract.errors import WiretrainError
from ..module_utils.contract.nodes import NodeSpec
from ..module_utils.contract.schema import expect
from ..module_utils.contract.state import StateDir
from ..module_utils.host import engine, runtimes
from ..module_utils.host.module import Result, locked, run_module, unseal

OPTIONS = {
    "state": {"type": "str", "choices": ["present", "absent", "purged"], "default": "present"},
    "spec": {"type": "dict", "required": True},
    "supervisor": {"type": "str", "no_log": True},  # No secret, but it would flood the host's log.
    "login": {"type": "str", "no_log": True},
    "archive": {"type": "str"},
}


def converge(module: AnsibleModule, state: StateDir) -> Result:
    params = module.params
    direct = params["spec"].get("is_direct", state.entry.exists() or state.peers_home.exists())
    node = runtimes.node(state, direct=direct, check_mode=module.check_mode)
    with locked(state, check_mode=module.check_mode):
        if params["state"] == "present":
            spec, supervisor = (
                expect(NodeSpec, params["spec"], "spec"),
                base64.b64decode(params["supervisor"]),
            )
            try:
                node.converge(
                    spec, supervisor=supervisor, login=unseal(params["login"]), archive=params["archive"]
                )
            except WiretrainError as error:
                raise engine.explained(error) from error
        else:
            place = {key: params["spec"][key] for key in ("data_dir", "hostname")}
            node.remove(**place, purge=params["state"] == "purged")
    return {
        "notices": node.warnings,
        "changed": bool(node.after),
        "changes": list(node.after),
        "diff": {"before": node.before, "after": node.after},
    }


if __name__ == "__main__":
    run_module(OPTIONS, converge)
