"""Documentation that the modules share."""


class ModuleDocFragment:
    DOCUMENTATION = r"""
author: The wiretrain maintainers
options:
  name:
    description: The mesh, which names the container and the state folder.
    type: str
    required: true
  packed:
    description: For wiretrain's own actions, more options as compressed JSON. The result comes likewise.
    type: str
requirements:
  - Python 3.9 or later on the host, and root
"""

    READ_ONLY = r"""
attributes:
  check_mode: {description: Changes nothing., support: full}
  diff_mode: {description: Changes nothing., support: none}
"""
