"""Open a way to a port in the node."""

from __future__ import annotations

DOCUMENTATION = r"""
module: port_forward
short_description: Give the SSH user a Unix socket that leads to a port in the node
description:
  - It opens no port on the host. C(ssh -L LOCAL:PATH) forwards to it.
extends_documentation_fragment: wiretrain.fleet.common
attributes:
  check_mode: {description: Opens it all the same., support: none}
  diff_mode: {description: Has nothing to show., support: none}
options:
  port: {description: The TCP port in the node., type: int, required: true}
"""

EXAMPLES = r"""
- name: Reach TensorBoard
  wiretrain.fleet.port_forward: {name: wiretrain, port: 6006}
"""

RETURN = r"""
path: {description: The socket., returned: success, type: str}
python: {description: The host's Python., returned: success, type: str}
is_answered: {description: Whether anything listens on the port., returned: success, type: bool}
"""

from ..module_utils.host import port_forwards
from ..module_utils.host.module import run_module

OPTIONS = {"port": {"type": "int", "required": True}}

if __name__ == "__main__":
    run_module(OPTIONS, lambda module, state: port_forwards.ensure(state, module.params["port"]))
