"""Documentation of the fetch action."""

DOCUMENTATION = r"""
module: fetch
short_description: Bring a job's logs and output to the controller
description:
  - Streams files of any size in bounded memory, skips those that it already has, and follows no link.
  - Tells the host which runs have arrived whole.
  - Draws C(metrics.jsonl) as C(metrics.png) if the controller has matplotlib.
extends_documentation_fragment: wiretrain.fleet.common
attributes:
  check_mode: {description: Fetches nothing., support: full}
  diff_mode: {description: Not shown., support: none}
options:
  data_dir: {description: The mesh's data folder on the host., type: str, required: true}
  runs: {description: The runs to fetch from this host., type: list, elements: str, required: true}
  labels: {description: "Of all hosts' runs, newest first.", type: list, elements: dict, required: true}
  dest: {description: The results folder., type: str, required: true}
  patterns: {description: Globs in C(.gitignore) style. By default all output., type: list, elements: str}
  checkpoint: {description: Offer this host's copy of the checkpoint too., type: bool, default: false}
"""

EXAMPLES = r"""
- name: Fetch the results
  wiretrain.fleet.fetch:
    name: wiretrain
    data_dir: "{{ job_plan.watch[inventory_hostname].data_dir }}"
    runs: "{{ job_plan.runs[inventory_hostname] }}"
    labels: "{{ job_plan.labels }}"
    dest: results
"""

RETURN = r"""
fetched: {description: How many files were fetched., returned: success, type: int}
bytes: {description: Their size., returned: success, type: int}
"""
