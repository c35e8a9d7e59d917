"""Documentation of the plan action."""

DOCUMENTATION = r"""
module: plan
short_description: Run one step of the planner for the whole fleet
description:
  - Runs on the controller, once for all hosts. It reads the inventory and what this collection's other
    actions have found earlier in the run, and returns the orders for the next tasks.
  - The step V(inventory) begins a run, and forgets what was found before it.
  - It fails with all the problems that it finds, each with its hosts and its remedy.
author: The wiretrain maintainers
extends_documentation_fragment: wiretrain.fleet.common.read_only
options:
  step:
    description: Where the run stands.
    type: str
    required: true
    choices: [inventory, hosts, teardown, table, keys, probes, verify, launch, locate, summary, status,
              examination, load, diagnosis, stop, jobs, dataset, spread, pushed, stacks, readmit, dequeued,
              unfetched, unchanged, clean]
  goal:
    description: What the run is for, which decides what the steps V(inventory) and V(hosts) check.
    type: str
    choices: [plan, provision, train, site, rotate, observe, control, status, history, clean, teardown]
  launch: {description: "The number or id of the only launch to look at.", type: str}
  hosts: {description: "For V(readmit), which hosts. By default all.", type: list, elements: str}
  dataset: {description: "For V(clean), a dataset to remove.", type: str}
  job: {description: The name of the only job to look at., type: str}
"""

EXAMPLES = r"""
- name: Check the inventory
  wiretrain.fleet.plan: {step: inventory, goal: plan}
  run_once: true
"""

RETURN = r"""
ansible_stats:
  description: >-
    C(wiretrain_plan), C(wiretrain_status), C(wiretrain_job), C(wiretrain_jobs), C(wiretrain_stacks) or
    C(wiretrain_doctor), published as with C(set_stats).
  returned: at the end of a playbook
  type: dict
failure:
  description: Why the play must fail. A task that failed by itself could publish nothing.
  returned: after a failed job or a diagnosis with errors
  type: str
"""
