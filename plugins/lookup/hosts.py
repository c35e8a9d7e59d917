"""The host pattern of the fleet."""

from __future__ import annotations

DOCUMENTATION = r"""
name: hosts
short_description: The groups that make up the fleet
description:
  - Returns the trainers' and the coordinator's groups, in whatever letter case the inventory has them.
  - If they are empty or too large it returns C(localhost), so that a play still runs and can say so.
author: The wiretrain maintainers
"""

EXAMPLES = r"""
- name: Work on the fleet
  hosts: "{{ query('wiretrain.fleet.hosts') }}"
"""

RETURN = r"""
_list: {description: Group names., type: list, elements: str}
"""

from typing import Any

from ansible.plugins.lookup import LookupBase

from ..plugin_utils.adapter.inventory import fleet_groups


class LookupModule(LookupBase):
    def run(self, terms: list[Any], variables: Any = None, **kwargs: Any) -> list[str]:
        return fleet_groups(variables) or ["localhost"]
