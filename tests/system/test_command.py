"""The command's verbs, two of which are imported only on demand."""

import subprocess
import sys
from pathlib import Path

import pytest

from .test_inventory import run


def test_the_help_lists_the_verbs_that_are_imported_on_demand():
    listed = run("wiretrain", "--help").stdout.partition("Commands:")[2]

    assert {"init", "lab", "plan"} <= {line.split()[0] for line in listed.strip().splitlines()}


@pytest.mark.parametrize(("typo", "verb"), [("ini", "init"), ("labs", "lab"), ("pln", "plan")])
def test_a_mistyped_verb_is_answered_with_the_right_one(typo, verb):
    done = run("wiretrain", typo)

    assert done.returncode == 2
    assert f"'{verb}'" in done.stderr


def test_a_playbooks_verb_imports_neither_paramiko_nor_the_lab(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")

    imported = run("wiretrain", "status", "--help").stderr.split()

    assert "ansible_runner" in imported
    assert not {"paramiko", "wiretrain_lab"} & set(imported)


def test_ctrl_c_while_the_command_still_loads_ends_it_quietly(tmp_path, monkeypatch):
    (tmp_path / "click.py").write_text("raise KeyboardInterrupt")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    done = run("wiretrain", "status")

    assert (done.returncode, done.stderr) == (130, "")


def test_bash_completes_verbs_options_and_hosts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text("[gpus]\nnear.example\nfar.example\n")
    (tmp_path / "wiretrain.yml").write_text("inventory: hosts")
    script = run("wiretrain", "completion", "bash").stdout
    program = Path(sys.executable).with_name("wiretrain")

    def complete(line):
        ask = f"COMP_WORDS=({line}); COMP_CWORD={line.count(' ')}; _wiretrain_completion {program}"
        return subprocess.check_output(
            ["bash", "-c", f"{script}\n{ask}; echo ${{COMPREPLY[@]}}"], text=True
        ).strip()

    assert list(map(complete, ["wiretrain pu", "wiretrain run --det", "wiretrain forward n"])) == [
        "push",
        "--detach",
        "near.example",
    ]
