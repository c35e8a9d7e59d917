"""The patches reach a real script however it is started, and a torch that has changed costs only them."""

import json
import os
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_STATE
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import Channels
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import ranks
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer.collection import supervisor_archive
from wiretrain_node.workers.environment import PTH_NAME, with_startup

from ..unit.factories import settings
from .pair import supervised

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


TRAINS = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    for step in range(20):
        model(torch.tensor([1.0 + dist.get_rank()])).backward()
        model.module.weight.data -= 0.01 * model.module.weight.grad
    print("trained", flush=True)
    dist.barrier()
"""
DDP = "nn/parallel/distributed.py"
NO_STEP_HOOK = [
    (path, "register_optimizer_step_post_hook", "after_each_step")
    for path in ("optim/optimizer.py", "profiler/__init__.py")
]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with supervised(tmp_path_factory.mktemp("pair"), real_torch=True) as pair:
        yield pair


def changed_torch(folder, *, renamed=(), moved=()):
    """Links to the real torch, but for (file, old name, new name) and (old path, new path)."""

    def own(path):
        for each in [*reversed(Path("torch", path).parents[:-1])]:
            if (link := folder / each).is_symlink():
                source = link.readlink()
                link.unlink()
                link.mkdir()
                for entry in source.iterdir():
                    (link / entry.name).symlink_to(entry)
        return folder / "torch" / path

    folder.mkdir()
    (folder / "torch").symlink_to(Path(find_spec("torch").origin).parent)
    for path, old, new in renamed:
        text = (file := own(path)).read_text()
        assert old in text
        file.unlink()
        file.write_text(text.replace(old, new))
    for old, new in moved:
        own(old).rename(own(new))
    return {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}  # Bytecode would reach the real one.


def through_the_shim(folder, script, variables, *, expected=0):
    (folder / "supervisor.pyz").write_bytes(supervisor_archive())
    brief = {"command": ["-c", script], "folder": "/", "first_rank": 0, "world_size": 1, "resumes": False}
    Channels(folder).brief.write(brief | {"checkpoint_dir": None})
    environment = os.environ | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= with_startup({"PYTHONPATH": str(folder), **variables}, folder / "supervisor.pyz")

    command = [sys.executable, "-I", "-S", folder / "supervisor.pyz", "shim", folder]
    status = subprocess.call(command, env=environment, timeout=120)

    output = (folder / "worker0").read_text()
    assert status == expected, output
    return output


def test_the_shim_compresses_a_script_that_runs_as_ever(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.theirs = True")

    output = through_the_shim(tmp_path, SCRIPT, ranks.compression(settings(job_compression="FP16")))

    assert "theirs ran: True torch loaded: False name: __main__" in output
    assert "wiretrain: job_compression sends gradients as fp16." in output


def test_a_script_may_end_while_gloo_still_drops_a_callback(tmp_path):
    output = through_the_shim(tmp_path, HASTY_SCRIPT, ranks.compression(settings(job_compression="fp16")))

    assert "Gloo ran the callback" in output


def test_a_worker_imports_the_contract_and_the_transport_but_has_neither_on_its_path(tmp_path):
    script = """
import sys
import ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds as rounds
import wiretrain_node.transport.calls as calls
print(rounds.__file__, calls.__file__, *(path for path in sys.path if "supervisor.pyz" in path))
"""

    contract, transport, *paths = through_the_shim(tmp_path, script, {}).split()

    assert all(file.startswith(f"{tmp_path}/supervisor.pyz/") for file in (contract, transport))
    assert paths == [f"{tmp_path}/supervisor.pyz/helpers"]


def test_this_torch_has_every_target_and_each_is_wrapped_once(tmp_path):
    script = """
import importlib.util
importlib.util.find_spec("torch")  # As libraries probe for it.
import torch.distributed.run, torch.distributed.checkpoint.state_dict
from wiretrain_node.patches import changes, table
print([fault for c in table.CHANGES if c.module.startswith("torch") and (fault := changes._fault(c))])
print(hasattr(torch.nn.parallel.DistributedDataParallel.__init__.__wrapped__, "__wrapped__"))
"""

    output = through_the_shim(tmp_path, script, ranks.compression(settings(job_compression="fp16")))

    assert output.splitlines()[-2:] == ["[]", "False"]
    assert "runs without" not in output


def test_a_plain_job_trains_on_a_torch_that_has_moved_things_and_says_what_it_lacks(real):
    launcher = "torch.distributed.launcher"
    for each in real:
        env = changed_torch(
            each.state.runtime / "changed",
            renamed=[
                (DDP, "_get_ddp_logging_data", "_logging_data"),
                *NO_STEP_HOOK,
                ("distributed/launcher/__init__.py", f"{launcher}.api", f"{launcher}.core"),
                ("distributed/run.py", f"{launcher}.api", f"{launcher}.core"),
            ],
            moved=[("distributed/launcher/api.py", "distributed/launcher/core.py")],
        )
    real.launch(TRAINS, env=env | {"PYTHONPATH": str(NODE_STATE.runtime / "changed")})

    job = real.outcome()

    assert job["state"] == "succeeded"
    assert "rank1 trained" in real.b.log
    causes = [
        "DDP's timers, as this torch has no torch.nn.parallel.distributed.DistributedDataParallel._get_ddp",
        "the count of steps, as this torch has no torch.optim.optimizer.register_optimizer_step_post_hook",
        f"the check of launchers, as this torch has no module {launcher}.api",
        f"torchrun's long exit barrier, as this torch has no module {launcher}.api",
    ]
    assert len(job["notes"]) == len(causes)
    for cause in causes:
        assert cause in " ".join(job["notes"])
        assert cause in real.a.log


@pytest.mark.parametrize(
    ("variables", "change", "words"),
    [
        (
            {"WIRETRAIN_COMPRESSION": "diloco"},
            {"renamed": [(DDP, "process_group=None", "group=None")]},
            "job_compression=diloco does not work, as this torch has no parameter process_group in ",
        ),
        (
            {"WIRETRAIN_COMPRESSION": "fp16"},
            {"moved": [("distributed/algorithms/ddp_comm_hooks", "distributed/algorithms/hooks")]},
            "job_compression does not work, as this torch has no module torch.distributed.algorithms.ddp_",
        ),
        (
            {"WIRETRAIN_ROUNDS": "{}"},
            {"renamed": NO_STEP_HOOK},
            "job_islands does not work, as this torch has no torch.optim.optimizer.register_optimizer_step",
        ),
    ],
    ids=["parameter", "module", "function"],
)
def test_a_feature_that_was_asked_for_is_refused_with_the_cause(tmp_path, variables, change, words):
    env = changed_torch(tmp_path / "changed", **change)

    through_the_shim(tmp_path, "import torch", variables | env, expected=1)

    events = map(json.loads, (tmp_path / "events").read_text().splitlines())
    (refusal,) = (event for event in events if "problem" in event)
    assert refusal["problem"].startswith(words)
    assert refusal["reason"] == "refused"


def test_a_command_that_replaces_pythonpath_keeps_the_patches_the_helpers_and_its_packages(real):
    (real.code / "sitecustomize.py").write_text("import builtins; builtins.theirs = True")
    real.launch(
        "\n    import greeting, wiretrain_torch; assert theirs" + TRAINS,
        shell="PYTHONPATH=. python -c 'import greeting, wiretrain_torch' && PYTHONPATH=. torchrun train.py",
        setup="touch $WIRETRAIN_PACKAGES/greeting.py",
        env=ranks.compression(settings(job_compression="diloco", job_diloco_every=4)),
    )

    job = real.outcome()

    assert job["state"] == "succeeded"
    (note,) = job["notes"]
    assert note.startswith("job_compression=diloco exchanges the model every 4 steps")
    assert not Path(sysconfig.get_path("purelib"), PTH_NAME).exists()


def make_read_only(pair):
    for each in pair:
        each.status()
        (each.state.root / "read-only").touch()
        each.restart()
        each.status()


def test_a_read_only_site_packages_is_got_round_through_the_users_own(pair):
    make_read_only(pair)
    script = "import importlib.util; print('helpers', importlib.util.find_spec('wiretrain_torch').origin)"

    pair.launch(script, shell="PYTHONPATH=. python3 train.py")

    assert pair.outcome()["state"] == "succeeded"
    assert "helpers /run/wiretrain-code/helpers/" in pair.b.log
    assert list(pair.b.data.home.rglob(PTH_NAME))


def test_a_read_only_venv_refuses_only_a_command_that_would_lose_what_was_asked_for(tmp_path):
    env = {"WIRETRAIN_COMPRESSION": "fp16"}
    with supervised(tmp_path, real_torch=True) as pair:
        make_read_only(pair)

        pair.launch("", shell="PYTHONPATH=. python train.py", env=env)
        assert "reaches its Python only through PYTHONPATH" in pair.outcome()["detail"]

        pair.launch("import wiretrain_node", shell="PYTHONPATH=.:$PYTHONPATH python train.py", env=env)
        assert pair.outcome()["state"] == "succeeded"
