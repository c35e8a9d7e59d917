"""Documentation of the access action."""

DOCUMENTATION = r"""
module: access
short_description: Publish the SSH command line that leads into a host's node
description:
  - Ansible cannot hand over a terminal, so C(wiretrain exec) runs ssh itself, with Ansible's settings.
extends_documentation_fragment: [wiretrain.fleet.common, wiretrain.fleet.common.read_only]
options:
  survey: {description: What M(wiretrain.fleet.facts) returned., type: dict, required: true}
  port: {description: A port in the node to open a port forward to., type: int}
"""

EXAMPLES = r"""
- name: Publish the way in
  wiretrain.fleet.access: {name: wiretrain, survey: "{{ wiretrain_facts.survey }}"}
"""

RETURN = r"""
ansible_stats: {description: "C(wiretrain_access), as with C(set_stats).", returned: success, type: dict}
"""
