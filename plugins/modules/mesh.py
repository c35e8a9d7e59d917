"""Manage a host's key and its copy of the member table."""

from __future__ import annotations

DOCUMENTATION = r"""
module: mesh
short_description: Manage a host's keys, member table and wg0.conf
description:
  - Creates the host's private key if it has none. The key never leaves the host, and no run overwrites it.
  - With O(membership), stores the member table and the wg0.conf that follows from it. A running node
    applies them without a restart. On a pod, it also lets the members' SSH keys log in.
extends_documentation_fragment: wiretrain.fleet.common
attributes:
  check_mode: {description: A key that would be made is returned as a placeholder., support: full}
  diff_mode: {description: Shows wg0.conf and the member table., support: full}
options:
  state:
    description: V(rotating) also creates the next key. V(absent) deletes the keys and the table.
    type: str
    choices: [present, rotating, absent]
    default: present
  kinds:
    description: The keys that it needs, beside those that it has. A host that has none gets V(wireguard).
    type: list
    elements: str
    choices: [wireguard, ssh]
    default: []
  membership: {description: "The host's name and the whole table, from the planner.", type: dict}
  revision:
    description: The revision that the host had when it was read. Any other fails the write.
    type: int
"""

EXAMPLES = r"""
- name: Create the host's key
  wiretrain.fleet.mesh: {name: wiretrain}
"""

RETURN = r"""
public_key: {description: The host's public key., returned: unless absent, type: str}
next_public_key: {description: The key that a rotation has staged., returned: unless absent, type: str}
ssh_keys: {description: For logging in to pods., returned: unless absent, type: list, elements: str}
"""

import shutil

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.contract.mesh import Membership
from ..module_utils.contract.schema import expect
from ..module_utils.contract.state import StateDir
from ..module_utils.host import keys, members, peer_logins
from ..module_utils.host.module import Result, locked, run_module

OPTIONS = {
    "state": {"type": "str", "choices": ["present", "rotating", "absent"], "default": "present"},
    "kinds": {"type": "list", "elements": "str", "choices": ["wireguard", "ssh"], "default": []},
    "membership": {"type": "dict"},
    "revision": {"type": "int"},
}


def converge(module: AnsibleModule, state: StateDir) -> Result:
    check_mode = module.check_mode
    with locked(state, check_mode=check_mode):
        if module.params["state"] == "absent":
            existed = state.mesh.exists()
            if existed and not check_mode:
                peer_logins.remove(state)
                shutil.rmtree(state.mesh)
            return {"changed": existed}
        public, created = keys.ensure(
            state, module.params["kinds"], rotate=module.params["state"] == "rotating", check_mode=check_mode
        )
        if not module.params["membership"]:
            return {**public, "changed": created}
        membership = expect(Membership, module.params["membership"], "membership")
        diff = members.store(state, membership, revision=module.params["revision"], check_mode=check_mode)
        return {**public, "changed": created or bool(diff), "diff": diff}


if __name__ == "__main__":
    run_module(OPTIONS, converge)
