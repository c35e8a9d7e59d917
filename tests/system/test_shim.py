"""The shim, run from the archive that hosts get."""

import json
import os
import subprocess
import sys

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import Channels
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer.collection import supervisor_archive


@pytest.mark.parametrize(
    ("world_size", "status", "said"), [("4", 3, "ran"), ("1", 1, "rank 2 of 1, not rank 2 of 4")]
)
def test_the_script_runs_only_in_the_planned_world(tmp_path, world_size, status, said):
    (tmp_path / "supervisor.pyz").write_bytes(supervisor_archive())
    brief = {
        "command": ["-c", "print('ran'); exit(3)"],
        "folder": "/",
        "first_rank": 2,
        "world_size": 4,
        "resumes": False,
        "checkpoint_dir": None,
    }
    Channels(tmp_path).brief.write(brief)
    environment = os.environ | {"RANK": "2", "LOCAL_RANK": "0", "WORLD_SIZE": world_size}
    command = [sys.executable, "-I", "-S", tmp_path / "supervisor.pyz", "shim", tmp_path]
    assert subprocess.call(command, env=environment) == status
    assert said in (tmp_path / "worker0").read_text()
    assert json.loads((tmp_path / "events").read_text().splitlines()[-1])["status"] == status
