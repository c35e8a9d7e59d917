"""The collection, its documentation and the lists that must not drift apart."""

import json
import os
import runpy
import subprocess
import sys
import tomllib
import zipfile
from importlib import import_module
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
MODULES = sorted(path.stem for path in (ROOT / "plugins/modules").glob("*.py"))


def test_the_collection_builds_and_documents_every_module_and_role(tmp_path):
    environment = os.environ | {
        "ANSIBLE_COLLECTIONS_PATH": str(tmp_path),
        "ANSIBLE_COLLECTIONS_SCAN_SYS_PATH": "0",
    }

    def run(program, *arguments):
        return subprocess.check_output(
            [BIN / program, *arguments], cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL
        )

    run("ansible-galaxy", "collection", "build", ROOT)
    run("ansible-galaxy", "collection", "install", "--offline", next(tmp_path.glob("*.tar.gz")))
    installed = tmp_path / "ansible_collections/wiretrain/fleet"
    assert (installed / "train/wiretrain_node/control/leader.py").is_file()

    modules = json.loads(run("ansible-doc", "--json", *(f"wiretrain.fleet.{name}" for name in MODULES)))
    assert len(modules) == len(MODULES)
    assert all(
        entry["doc"]["options"] and entry["examples"] and entry["return"] for entry in modules.values()
    )
    names = [f"wiretrain.fleet.{path.name}" for path in (ROOT / "roles").iterdir()]
    roles = json.loads(run("ansible-doc", "--json", "--type", "role", *names))
    assert all(roles[name]["entry_points"]["main"]["options"] for name in names)
    assert b"a.example:51820" in subprocess.check_output(
        [
            BIN / "ansible-playbook",
            "wiretrain.fleet.plan",
            "-v",
            "-i",
            "a.example,",
            "-e",
            "mesh_trainer_group=all",
        ],
        cwd=tmp_path,
        env=environment,
        stdin=subprocess.DEVNULL,
    )


def test_the_wheel_holds_wiretrain_torch_to_import_and_to_send_to_nodes(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], cwd=tmp_path, check=True)

    sources = list((ROOT / "train/wiretrain_torch").glob("*.py"))
    assert sources
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        for parent in ("", "ansible_collections/wiretrain/fleet/train/"):
            for source in sources:
                assert wheel.read(f"{parent}wiretrain_torch/{source.name}") == source.read_bytes()


@pytest.mark.parametrize("name", ["facts", "job", "job_info", "mesh", "node", "probe"])
def test_a_module_documents_the_options_that_it_takes(name):
    module = import_module(f"ansible_collections.wiretrain.fleet.plugins.modules.{name}")
    documented = yaml.safe_load(module.DOCUMENTATION)["options"]
    for option, spec in module.OPTIONS.items():
        documented[option].pop("description")
        assert documented[option] == {key: value for key, value in spec.items() if key != "no_log"}


def test_the_variables_page_follows_the_argument_specs():
    page = runpy.run_path(str(ROOT / "scripts/variables_page.py"))["page"]()
    assert (ROOT / "docs/variables.md").read_text() == f"{page}\n", "Run `make docs`."


def test_requirements_are_the_wheels_dependencies_and_torch():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    *shared, torch = (
        line for line in (ROOT / "requirements.txt").read_text().splitlines() if line[:1].isalpha()
    )
    assert shared == dependencies
    assert torch.startswith("torch==")
