"""wiretrain as users install it: in a new venv, with its dependencies from the index."""

import json
import re
import sys

from ..pythons import NEWEST_ON_CONTROLLER, python
from .checks import SHORT_GPT, assert_gpt_trained
from .harness import ROOT

OLDEST, BEYOND = map(int, re.findall(r"2\.(\d+)", (ROOT / "meta/runtime.yml").read_text()))


def install(fleet, interpreter, *requirements):
    """Return the minor version of the ansible-core that came with it."""
    venv = fleet.folder / "venv"
    fleet.run([interpreter, "-m", "venv", venv])
    fleet.run([venv / "bin/pip", "install", "--quiet", "--no-compile", *requirements])
    fleet.env["PATH"] = fleet.env["PATH"].replace(str(fleet.venv), str(venv))
    assert "No module" in fleet.run([venv / "bin/python", "-c", "import torch"], ok=False).stderr
    return int(re.search(r"core 2\.(\d+)", fleet.run(["ansible", "--version"]).stdout)[1])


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


def test_the_wheel_on_the_oldest_ansible(fleet, wheel):
    assert install(fleet, sys.executable, wheel, f"ansible-core==2.{OLDEST}.*") == OLDEST
    trains_both_ways(fleet, ["node1", "node2", "node3"])
    brings_up_a_lab(fleet)


def test_the_repository_on_the_newest_ansible(fleet):
    assert install(fleet, python(NEWEST_ON_CONTROLLER), f"git+file://{ROOT}") == BEYOND - 1
    fleet.use("node1", "node2")
    trains_both_ways(fleet, ["node1", "node2"])
    brings_up_a_lab(fleet)
