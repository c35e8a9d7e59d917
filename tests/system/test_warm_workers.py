"""A script cannot tell a warm worker from a cold one, and gets a cold one wherever it could."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import Channels
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer.collection import supervisor_archive
from wiretrain_node.patches.warm import imports
from wiretrain_node.patches.warm.worker import TITLE
from wiretrain_node.workers.environment import with_startup

from ..waiting import wait_for
from .pair import supervised

HEAD = "import json, multiprocessing, os, random, signal, sys, traceback\nimport torch\n"
LOOKS_AROUND = """
def in_child(_):
    return [__name__, sys.argv, os.getcwd(), os.environ["RANK"]]

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        child = pool.map(in_child, [0])
    unsteady = ("WIRETRAIN_WATCHED",)  # The process's id.
    print(json.dumps({
        "argv": [sys.argv, sys.orig_argv, open("/proc/self/cmdline").read()],
        "main": [__file__, __spec__, type(__loader__).__name__, sorted(globals()), traceback.format_stack()],
        "env": {name: value for name, value in os.environ.items() if name not in unsteady},
        "secret": "TOKEN=t" in open("/proc/self/environ").read(),
        "path": [sys.path, os.getcwd(), [type(finder).__name__ for finder in sys.meta_path]],
        "streams": [sys.stdin.read(), sys.stdout.write_through, type(os.environ).__name__],
        "signals": [str(signal.getsignal(number)) for number in range(1, 32)],
        "torch": [torch.get_num_threads(), hasattr(torch.distributed.init_process_group, "__wrapped__")],
        "child": child,
        "random": [random.random(), torch.rand(1).item(), hash("a")],
    }))
"""


class Shim:
    """The real one, with this test as its torchrun."""

    def __init__(self, folder):
        self.code, self.packages, self._channels = (
            folder / "code",
            folder / "packages",
            Channels(folder / "run"),
        )
        for each in (self.code, self.packages, self._channels.root):
            each.mkdir()
        (archive := folder / "supervisor.pyz").write_bytes(supervisor_archive())
        self._command = [sys.executable, "-I", "-S", archive, "shim", self._channels.root]
        self._env = os.environ | with_startup({"PYTHONPATH": str(self.packages)}, archive)
        self._process = self.warm_pid = None

    def write(self, text):
        (self.code / "train.py").write_text(text)

    def stand_by(self):
        wanted = {"script": "train.py", "folder": str(self.code), "env": {}}
        env = self._env | {"WIRETRAIN_WARM": json.dumps(wanted)}
        self._process = subprocess.Popen(self._command, env=env, stdin=subprocess.PIPE)
        children = Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children")
        (self.warm_pid,) = map(int, wait_for(lambda: children.read_text().split(), "a warm worker"))
        wait_for(self._is_at_rest, "its imports", every=0.05)

    def run(self, *arguments, env=None, expected=0):
        """Return the output, and whether the warm worker has run the script."""
        brief = {
            "command": ["train.py", *arguments],
            "folder": str(self.code),
            "first_rank": 0,
            "world_size": 1,
        }
        self._channels.brief.write(brief | {"resumes": False, "checkpoint_dir": None})
        for name in ("worker0", "events"):
            self._channels.output(name).write_text("")
        env = self._env | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"} | (env or {})
        process, self._process = self._process, None
        orders = json.dumps({"env": env, "output": os.devnull}).encode() if process else b""
        process = process or subprocess.Popen(self._command, env=env, stdin=subprocess.PIPE)
        process.communicate(orders, timeout=120)
        output = self._channels.output("worker0").read_text()
        assert process.returncode == expected, output
        return output, f'"pid": {self.warm_pid},' in self._channels.events.read_text()

    def _is_at_rest(self):
        """It reads its input, or has ended."""
        folder = Path(f"/proc/{self.warm_pid}")
        with suppress(OSError):
            return "pipe_read" in (folder / "wchan").read_text() or ") Z" in (folder / "stat").read_text()
        return False


@pytest.fixture
def shim(tmp_path):
    return Shim(tmp_path)


@pytest.fixture
def under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGHUP, before)


def test_a_script_finds_all_as_in_a_cold_start(shim, under_nohup):
    shim.write(HEAD + LOOKS_AROUND)
    cold = json.loads(shim.run("--lr", "$x y", env={"TOKEN": "t"})[0])
    shim.stand_by()
    assert Path(f"/proc/{shim.warm_pid}/cmdline").read_text() == f"{TITLE}\0"

    output, is_warm = shim.run("--lr", "$x y", env={"TOKEN": "t"})

    assert is_warm
    warm = json.loads(output)
    assert set(warm.pop("random")).isdisjoint(cold.pop("random"))
    assert warm == cold


def test_it_runs_the_script_as_it_is_now_with_its_warnings_traceback_and_status(shim):
    (shim.packages / "sitecustomize.py").write_text("print('a warning', flush=True)")
    shim.write(HEAD + "open('ran early', 'w')")
    shim.stand_by()
    shim.write(HEAD + "import csv\nraise KeyError(3)")

    output, is_warm = shim.run(expected=1)

    assert is_warm
    assert "a warning\n" in output
    assert f'Traceback (most recent call last):\n  File "{shim.code}/train.py", line 4, in <module>' in output
    assert not (shim.code / "ran early").exists()


THREADS = "\nprint(torch.get_num_threads())"


@pytest.mark.parametrize(
    ("script", "env", "file", "printed"),
    [
        ("import os; os.environ['OMP_NUM_THREADS'] = '1'\n" + HEAD + THREADS, {}, None, "1"),
        (HEAD + THREADS, {"OMP_NUM_THREADS": "1"}, None, "1"),
        (
            HEAD + "print(torch.fx._symbolic_trace._wrapped_methods_to_patch != [])",
            {"FX_PATCH_GETITEM": "1"},
            None,
            "True",
        ),
        (HEAD + "print(torch.is_own)", {}, "code/torch.py", "True"),
        (HEAD + "print(torch.is_own)", {}, "packages/torch.py", "True"),
    ],
    ids=["set before the import", "read by C", "read by Python", "a module of the user's", "an installation"],
)
def test_it_starts_cold_if_the_imports_would_now_go_otherwise(shim, script, env, file, printed):
    shim.write(HEAD)
    shim.stand_by()
    shim.write(script)
    if file:
        (shim.code.parent / file).write_text("is_own = True")

    output, is_warm = shim.run(env=env)

    assert (output.splitlines()[-1], is_warm) == (printed, False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"""Text."""\nimport os, numpy as np, torch, yaml, sys', ["os", "numpy as np", "torch"]),
        ("\ufeffimport torch.nn\r\nx = 1\r\nimport torch.fx", ["torch.nn"]),
        ("import model\nimport torch", []),
        ("from . import model\nimport torch", []),
        ("print()\nimport torch", []),
        ("import os", []),
        ("", []),
    ],
)
def test_only_leading_imports_of_known_libraries_run_ahead(tmp_path, text, expected):
    (tmp_path / "train.py").write_text(text)

    assert imports.leading(tmp_path / "train.py") == [f"import {name}" for name in expected]


def test_a_restart_and_the_next_launch_get_warm_workers_that_have_seen_no_secret(tmp_path):
    script = """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        weight = torch.ones(1, requires_grad=True)
        torch.optim.SGD([weight]).step()
        print("attempt", os.environ["WIRETRAIN_ATTEMPT"], "in", os.getpid(), torch.get_num_threads())
        while os.environ["WIRETRAIN_ATTEMPT"] == "1" and os.getenv("TOKEN"):
            time.sleep(0.1)
        dist.barrier()
        dist.destroy_process_group()
    """

    def warm_workers():
        found = pair.b.node.run("sh", "-c", f"pgrep --full '^{TITLE}'; true").split()
        return len(found) == 2 and found

    def assert_ran_in(workers, attempt):
        assert pair.outcome()["state"] == "succeeded"
        assert all(f"attempt {attempt} in {pid} 1\n" in pair.b.log for pid in workers)

    with supervised(tmp_path, real_torch=True) as pair:
        nodes = pair.plan.launch["nodes"]
        settings = {"nodes": nodes | {"b": nodes["b"] | {"procs": 2}}, "checkpoint_dir": "/job/src/out"}
        pair.launch(script, secrets={"TOKEN": "hunter2"}, max_restarts=1, **settings)
        for each in pair:
            each.await_log("attempt 1")
        workers = wait_for(warm_workers, "warm workers")
        assert not any(pair.b.node.succeeds("grep", "hunter2", f"/proc/{pid}/environ") for pid in workers)

        pair.a.node.run("pkill", "-KILL", "--full", " -u train.py")
        assert_ran_in(workers, 2)

        workers = wait_for(warm_workers, "others")
        pair.launch(f"{script}    print()", **settings)
        assert_ran_in(workers, 1)


def test_a_helper_that_keeps_the_early_output_open_does_not_make_the_script_run_twice(shim):
    helper = "import subprocess; subprocess.Popen('until [ -e ran ]; do sleep 0.1; done; pwd', shell=True)"
    (shim.packages / "sitecustomize.py").write_text(helper)
    shim.write(HEAD + "print('ran'); open('ran', 'w')")
    shim.stand_by()

    assert shim.run() == ("ran\n", True)


def test_the_finder_of_an_editable_install_runs_none_of_the_users_code_early(shim):
    (shim.packages / "sitecustomize.py").write_text(
        "import sys; from importlib.machinery import PathFinder\n"
        "class Finder:\n"
        f"    def find_spec(name, *_): return PathFinder.find_spec(name, [{str(shim.code)!r}])\n"
        "sys.meta_path.append(Finder); import plugin"
    )
    (shim.code / "plugin.py").write_text("open('ran', 'w')")
    shim.write(HEAD)

    shim.stand_by()

    assert not (shim.code / "ran").exists()
    assert shim.run() == ("", False)
