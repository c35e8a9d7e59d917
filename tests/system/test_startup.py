"""The patches reach a real script through the shim, and it runs as ever."""

import os
import subprocess
import sys

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import Channels
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import ranks
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer.collection import supervisor_archive

from ..unit.factories import settings

SCRIPT = """
import builtins, sys
print("theirs ran:", builtins.theirs, "torch loaded:", "torch" in sys.modules, "name:", __name__)
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
model(torch.ones(1)).backward()
dist.destroy_process_group()
"""

HASTY_SCRIPT = """
import threading, time, torch, torch.distributed as dist

class Callback:
    def __call__(self, future):
        return threading.get_ident()

    def __del__(self):
        time.sleep(0.02)  # A stand-in for a thread that has to wait for a core.

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
while True:
    future = dist.all_reduce(torch.ones(1 << 22), async_op=True).get_future()
    if future.then(Callback()).wait() != threading.get_ident():
        break
print("Gloo ran the callback")
"""


def through_the_shim(folder, script, variables):
    (folder / "supervisor.pyz").write_bytes(supervisor_archive())
    brief = {"command": ["-c", script], "folder": "/", "first_rank": 0, "world_size": 1, "resumes": False}
    Channels(folder).brief.write(brief)
    environment = os.environ | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"PYTHONPATH": str(folder), **variables}

    command = [sys.executable, "-I", "-S", folder / "supervisor.pyz", "shim", folder]
    status = subprocess.call(command, env=environment, timeout=120)

    output = (folder / "worker0").read_text()
    assert status == 0, output
    return output


def test_the_shim_compresses_a_script_that_runs_as_ever(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.theirs = True")

    output = through_the_shim(tmp_path, SCRIPT, ranks.compression(settings(job_compression="FP16")))

    assert "theirs ran: True torch loaded: False name: __main__" in output
    assert "wiretrain: job_compression sends gradients as fp16." in output


def test_a_script_may_end_while_gloo_still_drops_a_callback(tmp_path):
    output = through_the_shim(tmp_path, HASTY_SCRIPT, ranks.compression(settings(job_compression="fp16")))

    assert "Gloo ran the callback" in output
