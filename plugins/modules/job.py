"""Stage, start and stop a job on a node."""

from __future__ import annotations

DOCUMENTATION = r"""
module: job
short_description: Send code to a node, and start or stop a launch there
description:
  - Hands a launch to the node's supervisor and returns; the job then needs no controller.
  - The action plugin of the same name turns O(source) into the files to store, and supplies O(secrets).
extends_documentation_fragment: wiretrain.fleet.common
attributes:
  check_mode: {description: Sends and starts nothing., support: full}
  diff_mode: {description: Shows the launch that is started., support: partial}
options:
  state:
    description:
      - V(staged) stores O(source) or O(seed) for the launch that follows, and leaves a running job alone.
      - V(queued) leaves a launch with the node, to be started when its hosts are free.
      - V(stopped) returns when no process of the job is left on the node.
      - V(readmitted) has the job's leader take back O(hosts), which it had left out.
      - V(fetched) notes that O(folder) has the results of O(run), which may then be cleaned away.
    type: str
    choices: [staged, started, queued, stopped, readmitted, fetched]
    required: true
  source: {description: "The planner's scan of job_src. With V(started), it is sent whole.", type: dict}
  blobs: {description: The digests of the files that the code consists of., type: list, elements: str}
  seed: {description: "The planner's job_resume_from, to be sent in place of code.", type: dict}
  pack: {description: A file on the host with some of what is being sent., type: str}
  offset: {description: How many bytes the packs before it had., type: int, default: 0}
  content: {description: "For V(started), all the code's packs in base64.", type: str}
  launch: {description: "For V(started), the launch, from the planner.", type: dict}
  order: {description: "For V(started), this node's part in it.", type: dict}
  resources: {description: "For V(queued), which hosts it may get.", type: dict}
  launches:
    description: For V(stopped), the only ones to stop or to take out of the queue.
    type: list
    elements: str
  hosts: {description: "For V(readmitted), which hosts.", type: list, elements: str}
  data_dir: {description: "For V(fetched), the mesh's data folder on the host.", type: str}
  run: {description: "For V(fetched), the run's id.", type: str}
  folder: {description: "For V(fetched), the controller's.", type: str}
  receipt: {description: "For V(fetched), what it has.", type: dict}
  secrets: {description: The job's secrets as JSON in base64., type: str}
  reason: {description: "For V(stopped), what the record will say.", type: str, default: on request}
  code: {description: The same for programs., type: str, choices: [requested, replaced], default: requested}
"""

EXAMPLES = r"""
- name: Stop the job
  wiretrain.fleet.job: {name: wiretrain, state: stopped}
"""

RETURN = r"""
sent_files: {description: How many files the host lacked., returned: when staged, type: int}
"""

import base64
import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.contract.allocation import ResourceRequest
from ..module_utils.contract.jobs import Order
from ..module_utils.contract.queue_entries import QueueEntry
from ..module_utils.contract.schema import expect
from ..module_utils.contract.state import DataDir, StateDir
from ..module_utils.contract.transfers import Receipt
from ..module_utils.host import cleaning, launches
from ..module_utils.host.module import Result, locked, run_module, unseal

OPTIONS = {
    "state": {
        "type": "str",
        "choices": ["staged", "started", "queued", "stopped", "readmitted", "fetched"],
        "required": True,
    },
    "blobs": {"type": "list", "elements": "str"},
    "pack": {"type": "str"},
    "seed": {"type": "dict"},
    "offset": {"type": "int", "default": 0},
    "content": {"type": "str", "no_log": True},  # Or the code would be in the host's system log.
    "order": {"type": "dict"},
    "resources": {"type": "dict"},
    "launches": {"type": "list", "elements": "str"},
    "hosts": {"type": "list", "elements": "str"},
    "data_dir": {"type": "str"},
    "run": {"type": "str"},
    "folder": {"type": "str"},
    "receipt": {"type": "dict"},
    "secrets": {"type": "str", "no_log": True},
    "reason": {"type": "str", "default": "on request"},
    "code": {"type": "str", "choices": ["requested", "replaced"], "default": "requested"},
}


def converge(module: AnsibleModule, state: StateDir) -> Result:
    params, check_mode = module.params, module.check_mode
    if params["state"] == "stopped":  # Needs no lock, and must not wait for one.
        withdrawn = launches.withdraw(state, params["launches"] or (), check_mode=check_mode)
        stopped = launches.stop(
            state, params["reason"], code=params["code"], check_mode=check_mode, only=params["launches"]
        )
        return {"changed": withdrawn or stopped}
    if params["state"] == "readmitted":
        if not check_mode:
            launches.readmit(state, params["hosts"])
        return {"changed": True}
    if params["state"] == "fetched":
        if not check_mode:
            receipt = expect(Receipt, params["receipt"], "the receipt")
            cleaning.acknowledge(DataDir(Path(params["data_dir"])), params["run"], params["folder"], receipt)
        return {"changed": True}
    with locked(state, check_mode=check_mode):
        return _stage(state, params) if params["state"] == "staged" else _launch(state, params, check_mode)


def _stage(state: StateDir, params: Mapping[str, Any]) -> Result:
    data = launches.data_dir(state)
    if not params["pack"]:
        missing = launches.missing_blobs(data, params["blobs"] or [])
        return {"changed": bool(missing), "missing": missing}
    with open(params["pack"], "rb") as pack:
        if params["seed"]:
            launches.store_seed(data, params["seed"]["launch"], pack, offset=params["offset"])
        else:
            launches.store_code(data, pack)
    return {"changed": True}


def _launch(state: StateDir, params: Mapping[str, Any], check_mode: bool) -> Result:
    order, secrets = expect(Order, params["order"], "the order"), unseal(params["secrets"])
    if params["state"] == "queued":
        wanted = expect(ResourceRequest, params["resources"], "the resources")
        entry = QueueEntry(
            order=order, wish=wanted, secrets=secrets, queued_at=time.time(), round=0, chosen=None
        )
        return {"changed": launches.enqueue(state, entry, check_mode=check_mode)}
    if params["content"] and not check_mode:
        launches.store_code(launches.data_dir(state), io.BytesIO(base64.b64decode(params["content"])))
    changed = launches.start(state, order, secrets, check_mode=check_mode)
    return {"changed": changed, "diff": {"before": {}, "after": order["launch"]}}


if __name__ == "__main__":
    run_module(OPTIONS, converge)
