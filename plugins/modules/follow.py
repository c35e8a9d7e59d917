"""Documentation of the follow action."""

DOCUMENTATION = r"""
module: follow
short_description: Show a launch's progress and output while it runs
description:
  - Polls one node. The job does not depend on it, so it may be interrupted at any time.
extends_documentation_fragment: [wiretrain.fleet.common, wiretrain.fleet.common.read_only]
options:
  job: {description: "The job's C(job_name) and C(data_dir), from the planner.", type: dict, required: true}
  launch: {description: The launch's id., type: str, required: true}
  until: {description: When to return., type: str, choices: [now, dequeued, running, ended], required: true}
  output: {description: Show the node's log., type: bool, default: false}
  progress:
    description: Show each change of the job's state. If given, an elected leader's host takes that over.
    type: bool
  keep_up: {description: Skip output that comes faster than it can be shown., type: bool, default: false}
  pause: {description: Seconds to let output gather between calls., type: float, default: 0}
"""

EXAMPLES = r"""
- name: Wait for the job
  wiretrain.fleet.follow:
    name: wiretrain
    job: "{{ job_plan.watch[inventory_hostname] }}"
    launch: "{{ job_plan.launch_id }}"
    until: ended
    output: true
"""

RETURN = r"""
job: {description: The launch's record as this node last had it., returned: success, type: dict}
"""
