"""wiretrain as users install it: in a new venv, away from the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from .checks import SHORT_GPT, assert_gpt_trained
from .harness import BIN, ROOT


def newest_python():
    """ansible-core 2.20 and later need Python 3.12."""
    found = [shutil.which(f"python3.{minor}") for minor in range(20, 11, -1)]
    found += sorted(Path.home().glob(".pyenv/versions/3.1[2-9].*/bin/python"), reverse=True)
    works = (
        path
        for path in found
        if path
        and subprocess.run(
            [path, "-m", "ensurepip", "--version"], capture_output=True, check=False
        ).returncode
        == 0
    )
    return next(works, None)


def install(fleet, python, *requirements):
    venv = fleet.folder / "venv"
    fleet.run([python, "-m", "venv", venv])
    fleet.run([venv / "bin/pip", "install", "--quiet", "--no-compile", *requirements])
    fleet.env["PATH"] = fleet.env["PATH"].replace(str(BIN), str(venv / "bin"))
    assert "No module" in fleet.run([venv / "bin/python", "-c", "import torch"], ok=False).stderr


def trains_both_ways(fleet, hosts):
    fleet.cli("run", job_args=SHORT_GPT)
    assert_gpt_trained(fleet, hosts)
    fleet.use("node1")
    command = [
        "ansible-playbook",
        "wiretrain.fleet.site",
        "-i",
        fleet.inventory,
        "-e",
        "job_script=minimal.py",
    ]
    assert "[node1 rank0] rank 0 weights" in fleet.run(command).stdout


def brings_up_a_lab(fleet):
    try:
        fleet.run(["wiretrain", "lab", "up", "--hosts", "1"])
        fleet.inventory = fleet.folder / ".lab/inventory"
        assert json.loads(fleet.cli("status", "--json").stdout)["nodes"][0]["reachable"]
    finally:
        fleet.run(["wiretrain", "lab", "down"])


def test_the_wheel_on_the_oldest_ansible(fleet):
    fleet.run(
        [sys.executable, "-m", "build", "--outdir", "dist", ROOT]
    )  # The sdist, and the wheel from that.
    install(fleet, sys.executable, next(fleet.folder.glob("dist/*.whl")), "ansible-core==2.19.*")
    trains_both_ways(fleet, ["node1", "node2", "node3"])
    brings_up_a_lab(fleet)


def test_the_repository_on_the_newest_ansible(fleet):
    install(fleet, newest_python() or sys.executable, f"git+file://{ROOT}")
    fleet.use("node1", "node2")
    trains_both_ways(fleet, ["node1", "node2"])
    brings_up_a_lab(fleet)
