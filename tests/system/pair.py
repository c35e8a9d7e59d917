"""Two or three real supervisors, driven by the modules' own code.

They run on the oldest Python with a stand-in for torchrun, or else on this Python with its real torch.
"""

import io
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import (
    NODE_STATE,
    DataDir,
    StateDir,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import launches, supervisor_client
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer import source
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer.collection import supervisor_archive

from ..pythons import OLDEST_ON_HOSTS, python
from ..unit import factories
from ..waiting import wait_for
from .namespaces import linked_nodes
from .plans import Plan

PROGRAMS = Path(__file__).parent / "programs"
NOBODY = "65534:65534"
DISK_BYTES, DISK_BYTES_FOR_TORCH = 16 << 20, 1 << 30


class Supervisor:
    def __init__(self, name, node, state, plan, *, real_torch):
        self._real_torch = real_torch
        self.name, self.node, self.state, self.data = name, node, state, DataDir(state.root / "data")
        for folder in (state.mesh, state.control, state.runtime, self.data.root):
            folder.mkdir()
        state.members.write({"host": name, "table": plan.table})
        state.key.write_text(plan.keys[name].private)
        state.node.write(factories.node(plan.fleet.hosts[name]) | {"data_dir": str(self.data.root)})
        state.supervisor.write_bytes(supervisor_archive())
        shutil.copytree(PROGRAMS / "stand_in_torch", state.runtime / "stand_in_torch")
        self.start()

    def start(self):
        program = Path(sys.executable) if self._real_torch else python(OLDEST_ON_HOSTS)
        prefixes = {program.parents[1], program.resolve().parents[1]}
        env = {"PATH": f"{program.parent}:{os.environ['PATH']}", "SHARED": " ".join(map(str, prefixes))}
        if not self._real_torch:
            env["PYTHONPATH"] = str(NODE_STATE.runtime / "stand_in_torch")
        # Under a shell, as nsenter would stop itself along with a child that a test has stopped.
        command = ["sh", "-c", '"$@"; exit', "sh", program, "-I", "-S", NODE_STATE.supervisor, "supervise"]
        self.process = self.node.start("sh", PROGRAMS / "with-state.sh", self.state.root, *command, env=env)

    def signal(self, name):
        self.node.run("pkill", f"-{name}", "-f", "^[^ ]*python[^ ]* -I -S .*supervise$")

    def restart(self):
        """As Docker does, with all of the node's processes."""
        self.node.run("sh", "-c", "kill -KILL -1")
        self.process.wait()
        self.start()

    def status(self):
        return self.wait_for("an answer", bool)

    def wait_for(self, what, condition):
        status = supervisor_client.wait_for(self.state, condition, seconds=420 if self._real_torch else 90)
        assert status, f"{self.name} still waits for {what}"
        return status

    def await_job(self, *states):
        return self.wait_for(states, lambda status: status["job"] and status["job"]["state"] in states)["job"]

    def await_log(self, text):
        wait_for(lambda: text in self.log, f"{text!r} from {self.name}", every=0.05)

    @property
    def log(self):
        launches = sorted(self.data.logs("default").glob("*"))
        return "".join(path.read_text() for last in launches[-1:] for path in sorted(last.glob("*.log")))

    def fill_disk(self):
        subprocess.run(["cp", "/dev/zero", self.state.root / "filler"], capture_output=True, check=False)
        assert shutil.disk_usage(self.state.root).free == 0


class Pair:
    def __init__(self, plan, nodes, folder, *, real_torch):
        self.plan, self.code, self._launches = plan, folder / "code", 0
        self._all = [
            Supervisor(name, node, StateDir(folder / name), plan, real_torch=real_torch)
            for name, node in zip(plan.fleet.hosts, nodes, strict=True)
        ]
        self.a, self.b, *_ = self._all
        self.code.mkdir()

    def __iter__(self):
        return iter(self._all)

    def launch(self, script, *, secrets=None, gpus=(), env=None, user=NOBODY, **settings):
        """`settings` are fields of a Launch."""
        (self.code / "train.py").write_text(textwrap.dedent(script))
        self._launches += 1
        code = source.scan(self.code, include=[], leave_out=()).save(self.code.parent)
        blobs = source.blobs({"root": str(self.code), "code": code}, saved_in=self.code.parent)
        numbered = {"id": f"{self._launches:04d}-test", "number": self._launches}
        launch = (
            self.plan.launch
            | numbered
            | {"code": code, "command": [] if "shell" in settings else ["train.py"]}
            | settings
        )
        self._members = [each for each in self if each.name in launch["nodes"]]
        for each in self._members:
            missing = launches.missing_blobs(each.data, list(blobs))
            for pack in source.packs({digest: blobs[digest] for digest in missing}):
                launches.store_code(each.data, io.BytesIO(b"".join(pack)))
            order = {
                "launch": launch,
                "host": each.name,
                "user": user,
                "issued": launch["id"],
                "env": self.plan.environment(each.name) | (env or {}),
                "gpus": list(gpus),
            }
            launches.start(each.state, order, secrets or {}, check_mode=False)

    def outcome(self):
        """The leader's record, once both have ended."""
        return [each.await_job("succeeded", "failed", "stopped") for each in self._members][0]  # noqa: RUF015


@contextmanager
def supervised(folder, *, real_torch=False, hosts="ab"):
    plan = Plan.of_linked_nodes(hosts, node_gpus=0, job_rendezvous="c10d" if real_torch else "static")
    with ExitStack() as stack:
        for name in hosts:  # Small disks of their own, which a test can fill.
            (folder / name).mkdir()
            options = f"size={DISK_BYTES_FOR_TORCH if real_torch else DISK_BYTES},mode=755"
            subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder / name], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", folder / name], check=True)
        pair = Pair(plan, stack.enter_context(linked_nodes(plan.hostnames)), folder, real_torch=real_torch)
        try:
            yield pair
        finally:
            for each in pair:
                print(f"--- {each.name}\n{each.process.output}{each.log[-4000:]}")
