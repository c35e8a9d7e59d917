"""Read a job's log and files."""

from __future__ import annotations

DOCUMENTATION = r"""
module: job_info
short_description: Read a job's progress, log and files
description:
  - The host's side of M(wiretrain.fleet.follow) and M(wiretrain.fleet.fetch). Each call returns a
    bounded amount, and none follows a link that the job has made.
extends_documentation_fragment: [wiretrain.fleet.common, wiretrain.fleet.common.read_only]
options:
  data_dir: {description: The mesh's data folder on the host., type: str, required: true}
  job_name: {description: The job whose log to read., type: str}
  run: {description: The run whose files to list or pack., type: str}
  query:
    description:
      - V(log) reads on from O(cursor), V(files) lists, and V(pack) copies O(pieces) to O(target).
      - V(queue) tells what O(launch) is waiting for, on the host that keeps it.
    type: str
    choices: [log, files, pack, queue]
    required: true
  launch: {description: The launch whose log to read., type: str}
  cursor: {description: What the last call returned. Without it no lines are read., type: list, elements: int}
  seen: {description: The job's last known detail. A different one ends the wait., type: str}
  wait: {description: Seconds to wait for news., type: float, default: 0}
  quiet_in: {description: States in which O(seen) is ignored., type: list, elements: str, default: []}
  keep_up: {description: Skip lines rather than fall behind., type: bool, default: false}
  bars: {description: "The progress bars that the reader shows, if it shows any.", type: dict}
  files: {description: Entries of the listing., type: dict}
  pieces: {description: Parts of those files., type: list, elements: list}
  target: {description: A new file in the SSH user's temporary folder., type: str}
"""

EXAMPLES = r"""
- name: List a job's files
  wiretrain.fleet.job_info:
    {name: wiretrain, data_dir: /var/lib/wiretrain/wiretrain/data, run: default@0001-5e1f07, query: files}
"""

RETURN = r"""
job: {description: The launch's record., returned: for a log, type: dict}
text: {description: Whole lines of the log., returned: for a log, type: str}
cursor: {description: Where to read on., returned: for a log, type: list, elements: int}
skipped_bytes: {description: How many bytes were passed over., returned: for a log, type: int}
bars: {description: The progress bar of each source., returned: for a log, type: dict}
more: {description: Whether more lines are waiting., returned: for a log, type: bool}
detail: {description: What it waits for. Null once it has left the queue., returned: for a queue, type: str}
files: {description: The job's files by name., returned: for files, type: dict}
checkpoint: {description: Those of its newest checkpoint., returned: for files, type: dict}
stale: {description: The files that have changed since the listing., returned: for a pack, type: list}
"""

import os
from itertools import starmap
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.contract.bundles import Piece
from ..module_utils.contract.schema import expect
from ..module_utils.contract.state import DataDir, StateDir
from ..module_utils.contract.transfers import Artifacts, Packed
from ..module_utils.host import artifacts, logtail
from ..module_utils.host.module import Result, run_module

OPTIONS = {
    "data_dir": {"type": "str", "required": True},
    "job_name": {"type": "str"},
    "run": {"type": "str"},
    "query": {"type": "str", "choices": ["log", "files", "pack", "queue"], "required": True},
    "launch": {"type": "str"},
    "cursor": {"type": "list", "elements": "int"},
    "seen": {"type": "str"},
    "wait": {"type": "float", "default": 0},
    "quiet_in": {"type": "list", "elements": "str", "default": []},
    "keep_up": {"type": "bool", "default": False},
    "bars": {"type": "dict"},
    "files": {"type": "dict"},
    "pieces": {"type": "list", "elements": "list"},
    "target": {"type": "str"},
}


def read(module: AnsibleModule, state: StateDir) -> Result:
    params = module.params
    data, run = DataDir(Path(params["data_dir"])), params["run"]
    if params["query"] == "log":
        waiting = {key: params[key] for key in ("cursor", "seen", "wait", "quiet_in", "keep_up", "bars")}
        return logtail.tail(state, data.launch(params["job_name"], params["launch"]), **waiting)
    if params["query"] == "queue":
        return logtail.turn(state, params["launch"], seen=params["seen"], wait=params["wait"])
    if params["query"] == "files":
        return artifacts.listing(data, run)
    files, target = expect(Artifacts, params["files"], "the files"), Path(params["target"])
    target.unlink(missing_ok=True)
    with target.open("xb") as stream:
        os.fchown(stream.fileno(), target.parent.stat().st_uid, -1)  # SFTP reads it, without become.
        stale = artifacts.pack(data, run, files, starmap(Piece, params["pieces"]), stream)
        return Packed(size=stream.tell(), stale=stale)


if __name__ == "__main__":
    run_module(OPTIONS, read)
