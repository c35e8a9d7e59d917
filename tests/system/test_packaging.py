"""The collection, its documentation and the lists that must not drift apart."""

import ast
import json
import os
import re
import runpy
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
MODULES = sorted(path.stem for path in (ROOT / "plugins/modules").glob("*.py"))
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
COLLECTION = "ansible_collections/wiretrain/fleet"
# Where the wheel has each part of the checkout.
WHEEL_LAYOUT = {
    "wiretrain": "cli/wiretrain",
    "wiretrain_lab": "lab/wiretrain_lab",
    "wiretrain_torch": "train/wiretrain_torch",
    **{
        f"{COLLECTION}/{part}": part
        for part in ("galaxy.yml", "meta", "playbooks", "plugins", "roles", "train")
    },
}


def requirements(path):
    return [line for line in path.read_text().splitlines() if line[:1].isalpha()]


def imported_distributions(*folders):
    """The names of the outside packages that the code in these folders imports."""
    modules = set()
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    own = {place.partition("/")[0] for place in WHEEL_LAYOUT}
    outside = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - own
    providers = packages_distributions()
    return {providers[module][0].lower().replace("_", "-") for module in outside}


def names(specifiers):
    return {re.match(r"[\w-]+", specifier)[0] for specifier in specifiers}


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
    installed = tmp_path / COLLECTION
    needs = yaml.safe_load((installed / "meta/execution-environment.yml").read_text())["dependencies"]
    assert requirements(installed / needs["python"]) == requirements(ROOT / "meta/requirements.txt")
    assert "rsync" in requirements(installed / needs["system"])
    assert not (installed / "requirements.txt").exists()  # It would bring torch.
    assert (installed / "train/wiretrain_node/control/leader.py").is_file()

    modules = json.loads(run("ansible-doc", "--json", *(f"wiretrain.fleet.{name}" for name in MODULES)))
    assert len(modules) == len(MODULES)
    assert all(
        entry["doc"]["options"] and entry["examples"] and entry["return"] for entry in modules.values()
    )
    role_names = [f"wiretrain.fleet.{path.name}" for path in (ROOT / "roles").iterdir()]
    roles = json.loads(run("ansible-doc", "--json", "--type", "role", *role_names))
    assert all(roles[name]["entry_points"]["main"]["options"] for name in role_names)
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


def test_the_wheel_holds_every_source_file_in_its_place_and_nothing_else(wheel):
    expected = {}
    for place, part in WHEEL_LAYOUT.items():
        for path in (ROOT / part, *(ROOT / part).rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                expected[str(place / path.relative_to(ROOT / part))] = path

    with zipfile.ZipFile(wheel) as archive:
        entries = {
            entry.filename: entry for entry in archive.infolist() if ".dist-info/" not in entry.filename
        }
        assert entries.keys() == expected.keys()
        for name, path in expected.items():
            assert archive.read(name) == path.read_bytes(), name
            assert entries[name].external_attr >> 16 & 0o100 == path.stat().st_mode & 0o100, name


def test_the_checkouts_site_yml_is_the_collections():
    (step,) = yaml.safe_load((ROOT / "site.yml").read_text())

    assert (ROOT / step["ansible.builtin.import_playbook"]).samefile(ROOT / "playbooks/site.yml")


def test_the_wheel_requires_what_it_imports():
    assert names(DEPENDENCIES) == imported_distributions("cli", "lab", "plugins")


def test_the_collection_requires_what_its_plugins_import_in_the_wheels_versions():
    declared = requirements(ROOT / "meta/requirements.txt")

    assert names(declared) == imported_distributions("plugins") - {"ansible-core"}
    assert set(declared) <= set(DEPENDENCIES)


def test_the_variables_page_follows_the_argument_specs():
    page = runpy.run_path(str(ROOT / "scripts/variables_page.py"))["page"]()
    assert (ROOT / "docs/variables.md").read_text() == f"{page}\n", "Run `make docs`."


def test_requirements_are_the_wheels_dependencies_and_torch():
    *shared, torch = requirements(ROOT / "requirements.txt")
    assert shared == DEPENDENCIES
    assert torch.startswith("torch==")
