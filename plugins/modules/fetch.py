"""Documentation of the fetch action."""

DOCUMENTATION = r"""
module: fetch
short_description: Bring a job's logs and output to the controller
description:
  - Streams files of any size in bounded memory, skips those that it already has, and follows no link.
  - Draws C(metrics.jsonl) as C(metrics.png) if the controller has matplotlib.
extends_documentation_fragment: wiretrain.fleet.common
attributes:
  check_mode: {description: Only lists., support: full}
  diff_mode: {description: Not shown., support: none}
options:
  job: {description: "The job's C(job_name) and C(data_dir), from the planner.", type: dict, required: true}
  dest: {description: The results folder., type: str, required: true}
  patterns: {description: Globs in C(.gitignore) style. By default all output., type: list, elements: str}
  checkpoint: {description: Offer this host's copy of the checkpoint too., type: bool, default: false}
"""

EXAMPLES = r"""
- name: Fetch the results
  wiretrain.fleet.fetch: {name: wiretrain, job: "{{ job_plan.watch[inventory_hostname] }}", dest: results}
"""

RETURN = r"""
fetched: {description: How many files were fetched., returned: success, type: int}
bytes: {description: Their size., returned: success, type: int}
folder: {description: The job's folder on the controller., returned: success, type: str}
left: {description: "What stays on the host, by reason.", returned: success, type: dict}
checkpoint: {description: Where the checkpoint is if it was fetched., returned: success, type: str}
earlier: {description: Where an earlier launch's files were moved., returned: success, type: str}
picture: {description: The plot if one was drawn., returned: success, type: str}
"""
