"""Stage, start and stop a job on a node."""

from __future__ import annotations

import io

DOCUMENTATION = r"""
module: job
short_description: Send code to a node, and start or stop a launch there
description:
  - Hands a launch to the node's supervisor and returns; the job then needs no controller.
  - The action plugin of the same name turns O(source) into the files to store, and supplies O(secrets).
author: The wiretrain maintainers
extends_documentation_fragment: wiretrain.fleet.common
attributes:
  check_mode: {description: Sends and starts nothing., support: full}
  diff_mode: {description: Shows the launch that is started., support: partial}
options:
  state:
    description:
      - V(staged) stores code without touching a running job.
      - V(seeded) stores C(job_resume_from) for the launch that follows.
      - V(queued) leaves a launch with the node, to be started when its hosts are free.
      - V(stopped) returns when no process of the job is left on the node.
      - V(readmitted) has the job's leader take back O(hosts), which it had left out.
    type: str
    choices: [staged, seeded, started, queued, stopped, readmitted]
    required: true
  source: {description: "The planner's scan of job_src. With V(started), it is sent whole.", type: dict}
  blobs: {description: The digests of the files that the code consists of., type: list, elements: str}
  archive: {description: A file on the host that holds the missing ones., type: str}
  seed: {description: "For V(seeded), what to send, from the planner.", type: dict}
  offset: {description: "For V(seeded), how many bytes have come before O(archive).", type: int, default: 0}
  content: {description: "For V(started), an archive of them all in base64.", type: str}
  launch: {description: "For V(started), the launch, from the planner.", type: dict}
  order: {description: "For V(started), this node's part in it.", type: dict}
  resources: {description: "For V(queued), which hosts it may get.", type: dict}
  launches:
    description: For V(stopped), the only ones to stop or to take out of the queue.
    type: list
    elements: str
  hosts: {description: "For V(readmitted), which hosts.", type: list, elements: str}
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
import time
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.contract.jobs import Order
from ..module_utils.contract.queue_entries import QueueEntry
from ..module_utils.contract.schema import expect
from ..module_utils.contract.state import StateDir
from ..module_utils.host import launches
from ..module_utils.host.module import Result, locked, run_module, unseal

OPTIONS = {
    "state": {
        "type": "str",
        "choices": ["staged", "seeded", "started", "queued", "stopped", "readmitted"],
        "required": True,
    },
    "blobs": {"type": "list", "elements": "str"},
    "archive": {"type": "str"},
    "seed": {"type": "dict"},
    "offset": {"type": "int", "default": 0},
    "content": {"type": "str", "no_log": True},  # Or the code would be in the host's system log.
    "order": {"type": "dict"},
    "resources": {"type": "dict"},
    "launches": {"type": "list", "elements": "str"},
    "hosts": {"type": "list", "elements": "str"},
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
    with locked(state, check_mode=check_mode):
        if params["state"] == "queued":
            given = {
                "order": params["order"],
                "wish": params["resources"],
                "secrets": unseal(params["secrets"]),
            }
            entry = expect(
                QueueEntry, {**given, "queued_at": time.time(), "round": 0, "chosen": None}, "the entry"
            )
            return {"changed": launches.enqueue(state, entry, check_mode=check_mode)}
        if params["state"] == "started":
            order = expect(Order, params["order"], "the order")
            if params["content"] and not check_mode:
                launches.store_blobs(
                    launches.data_dir(state), io.BytesIO(base64.b64decode(params["content"]))
                )
            changed = launches.start(state, order, unseal(params["secrets"]), check_mode=check_mode)
            return {"changed": changed, "diff": {"before": {}, "after": order["launch"]}}
        data = launches.data_dir(state)
        if params["state"] == "seeded":
            launches.store_seed(
                data, params["seed"]["job_name"], Path(params["archive"]), offset=params["offset"]
            )
            return {"changed": True}
        if params["archive"]:
            with open(params["archive"], "rb") as archive:
                launches.store_blobs(data, archive)
        missing = launches.missing_blobs(data, params["blobs"] or [])
        return {"changed": bool(params["archive"] or missing), "missing": missing}


if __name__ == "__main__":
    run_module(OPTIONS, converge)
