"""Other people's scripts under real supervisors and torchrun, killed at random moments."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from random import Random

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import walk

from ..waiting import wait_for
from .pair import PROGRAMS, supervised

pytestmark = pytest.mark.long

KILLS = 10
SFT = (
    "--model_name_or_path=model --dataset_name=texts --output_dir=out --max_steps=400 --save_steps=5 "
    "--save_total_limit=2 --use_peft --use_cpu --bf16=false --report_to=none --disable_tqdm=true "
    "--gradient_checkpointing=false --log_level=info --log_level_replica=info"
)
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": "/job/home/hf"}


def own(script, place="out", **settings):
    return lambda _: ((PROGRAMS / script).read_text(), place, settings)


def trls_sft(code):
    subprocess.run([sys.executable, PROGRAMS / "tiny_llama.py"], cwd=code, check=True)
    script = Path(find_spec("trl").origin).with_name("scripts") / "sft.py"
    resume_args = ["--resume_from_checkpoint", "{checkpoint}"]
    return script.read_text(), "out", {"command": ["train.py", *SFT.split()], "resume_args": resume_args}


SCRIPTS = {
    "trainer": own("trainer.py"),
    "trl": trls_sft,
    "lightning": own("lightning_best.py", resume_args=["--resume"]),
    "fsdp2": own("fsdp_async.py", resume_args=["{checkpoint}"]),
    "one file": own("one_snapshot.py", "snapshot.pt"),
}


def worker_of(node):
    """Its process id on this machine, so that a signal reaches it within a save's few milliseconds.

    It is the oldest of its name, which a warm worker shares while it starts.
    """
    inside, started = node.node.run("readlink", "/proc/self/ns/pid").strip(), {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (
                os.readlink(process / "ns/pid") == inside
                and b"-u\0train.py" in (process / "cmdline").read_bytes()
            ):
                started[int(process.name)] = int(
                    (process / "stat").read_text().rpartition(")")[2].split()[19]
                )
    assert started, f"{node.name} has no worker"
    return min(started, key=started.get)


def await_writing(place):
    def look():
        with suppress(FileNotFoundError):
            return place.stat().st_mtime_ns if place.is_file() else {name for name, _ in walk(place)}
        return None

    before = look()
    wait_for(lambda: look() != before, "a save to begin", 300, every=0.001)


def starts(node):
    """TRL's script says only where it resumes."""
    return [int(step) for step in re.findall(r"(?:starts at|and global) step (\d+)", node.log)]


def held(node):
    """The steps of the saves that all nodes have held, or 1 where the name does not say."""
    names = re.findall(r"every node holds .* the newest is (.*)", node.log)
    return [
        int(found[1]) if (found := re.search(r"(?:step|checkpoint)[-=](\d+)", name)) else 1 for name in names
    ]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_killed_script_resumes_from_a_whole_save_and_ends_alike_on_all_hosts(tmp_path, name):
    random = Random(0)
    with supervised(tmp_path, real_torch=True) as pair:
        script, place, settings = SCRIPTS[name](pair.code)
        pair.launch(script, checkpoint_dir=f"/job/src/{place}", max_restarts=KILLS, env=OFFLINE, **settings)
        wait_for(lambda: held(pair.a), "the first save", 300)
        for kill in range(1, KILLS + 1):
            victim, begun = worker_of(random.choice([pair.a, pair.b])), len(starts(pair.a))
            saves = len(held(pair.a)) + random.randrange(2)
            wait_for(lambda saves=saves: len(held(pair.a)) >= saves, "another save", 300)
            await_writing(pair.a.data.current_src / place)
            time.sleep(random.uniform(0, 0.01 if kill % 2 else 0.3))  # The random moment.
            safe = max([held(pair.a)[-1], *starts(pair.a)])
            os.kill(victim, signal.SIGKILL)

            wait_for(lambda begun=begun: all(len(starts(each)) > begun for each in pair), "a restart", 300)

            assert safe <= starts(pair.a)[-1] == starts(pair.b)[-1]
            assert pair.a.status()["job"]["attempt"] == kill + 1

        assert pair.outcome()["state"] == "succeeded"
        assert any("of no whole save" in each.log for each in pair), "no kill has caught a save half-way"
        (first,), (second,) = (
            re.findall("ends with .*|Training completed.*models", each.log) for each in pair
        )
        assert first == second


def test_ranks_may_finish_more_than_five_minutes_apart(tmp_path):
    with supervised(tmp_path, real_torch=True) as pair:
        pair.launch("import os, time; time.sleep(320 * int(os.environ['RANK']))")

        assert pair.outcome()["state"] == "succeeded"
