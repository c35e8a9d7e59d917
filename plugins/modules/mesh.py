"""Manage a host's key and its copy of the member table."""

from __future__ import annotations

DOCUMENTATION = r"""
module: mesh
short_description: Manage a host's WireGuard key, member table and wg0.conf
description:
  - Creates the host's private key if it has none. The key never leaves the host, and no run overwrites it.
  - With O(membership), stores the member table and the wg0.conf that follows from it. A running node
    applies them without a restart.
author: The wiretrain maintainers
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
"""

import shutil
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils import keys, machine, supervisor_client
from ..module_utils.formats import Membership
from ..module_utils.module import locked, run_module
from ..module_utils.state import StateDir, WiretrainError, encode_document, read_document, write_atomically
from ..module_utils.survey import config_text

OPTIONS = {
    "state": {"type": "str", "choices": ["present", "rotating", "absent"], "default": "present"},
    "membership": {"type": "dict"},
    "revision": {"type": "int"},
}


def converge(module: AnsibleModule, state: StateDir) -> dict[str, Any]:
    check_mode = module.check_mode
    with locked(state, check_mode=check_mode):
        if module.params["state"] == "absent":
            existed = state.mesh.exists()
            if existed and not check_mode:
                shutil.rmtree(state.mesh)
            return {"changed": existed}
        result = ensure_keys(state, rotate=module.params["state"] == "rotating", check_mode=check_mode)
        if membership := module.params["membership"]:
            diff = store(state, membership, revision=module.params["revision"], check_mode=check_mode)
            result.update(changed=result["changed"] or bool(diff), diff=diff)
        return result


def ensure_keys(state: StateDir, *, rotate: bool, check_mode: bool) -> dict[str, Any]:
    missing = [path for path in ([state.key, state.next_key] if rotate else [state.key]) if not path.exists()]
    if not check_mode:
        state.mesh.mkdir(mode=0o700, exist_ok=True)
        for path in missing:
            keys.create(path)
    next_key, key = (
        keys.public_key(path)
        or (f"(a new {path.stem} key {machine.identity()[:12]})" if path in missing else None)
        for path in (state.next_key, state.key)
    )
    return {
        "changed": bool(missing),
        "public_key": key,
        "next_public_key": None if next_key == key else next_key,
    }


def store(
    state: StateDir, membership: Membership, *, revision: int | None, check_mode: bool
) -> list[dict[str, str]]:
    stored: Membership | None = read_document(state.members)
    if stored and stored != membership and stored["table"]["revision"] != revision:
        raise WiretrainError("another run changed the member table while this one was planning. Run again.")
    diff = []
    # wg0.conf first: the supervisor acts on a staged key only while wg0.conf has the one that it follows.
    for path, text in (
        (state.config, config_text(membership)),
        (state.members, encode_document(membership).decode()),
    ):
        before = path.read_text(errors="replace") if path.exists() else ""
        if before != text:
            diff.append(
                {"before_header": str(path), "after_header": str(path), "before": before, "after": text}
            )
            if not check_mode:
                write_atomically(path, text.encode())
    if diff and not check_mode:
        supervisor_client.ask(state, reconcile=True)
    return diff


if __name__ == "__main__":
    run_module(OPTIONS, converge)
