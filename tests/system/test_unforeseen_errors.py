"""A bug in an action or a module shows its cause, through the command and through plain Ansible."""

import re
import shutil
import sys

import pytest

from .test_inventory import ROOT, run

# An exception without a message is the kind that Ansible reports as a bare "Task failed."
BUG = "\n\ndef {}(*_, **__):\n    raise AssertionError\n"


@pytest.fixture(scope="module")
def collections(tmp_path_factory):
    """A copy of the collection with two bugs, each of which strikes before anything is read or changed."""
    folder = tmp_path_factory.mktemp("collections")
    copy = folder / "ansible_collections/wiretrain/fleet"
    for part in ("meta", "playbooks", "plugins", "roles"):
        shutil.copytree(ROOT / part, copy / part)
    shutil.copy(ROOT / "galaxy.yml", copy)
    for file, name in (
        ("plugin_utils/planner/status.py", "fresh_plan"),
        ("module_utils/host/survey.py", "take"),
    ):
        with (copy / "plugins" / file).open("a") as source:
            source.write(BUG.format(name))
    return folder


@pytest.mark.parametrize("front", [("wiretrain", "{}"), ("ansible-playbook", "wiretrain.fleet.{}")], ids=min)
@pytest.mark.parametrize(
    ("verb", "place"), [("plan", r"status\.py:\d+ in fresh_plan"), ("fetch", r"survey\.py:\d+ in take")]
)
def test_an_unforeseen_exception_shows_its_type_and_place(
    collections, tmp_path, monkeypatch, front, verb, place
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANSIBLE_COLLECTIONS_PATH", str(collections))
    local = f"ansible_connection=local ansible_become=false ansible_python_interpreter={sys.executable}"
    (tmp_path / "hosts").write_text(f"[gpus]\nhere {local}\n")

    done = run(front[0], front[1].format(verb), "-i", "hosts")

    assert done.returncode
    assert re.search(rf"unexpected AssertionError \(at {place}\)", done.stdout + done.stderr), done
