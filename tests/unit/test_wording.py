"""Each remedy is worded for the front that the user has used."""

import ast
import json
import re
from pathlib import Path

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.published import INVOCATION
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import wording

ROOT = Path(__file__).parents[2]
SPEAKING = ("action", "plugin_utils", "module_utils/host")


@pytest.fixture
def typed(monkeypatch):
    def set_line(options=(), script=()):
        line = {"inventory": ["-i", "my fleet"], "options": options, "script": script}
        monkeypatch.setenv(INVOCATION, json.dumps(line))

    return set_line


@pytest.mark.parametrize(
    ("word", "playbook", "command"),
    [
        (lambda: wording.verb("provision"), "provision.yml", "`wiretrain up -i 'my fleet'`"),
        (lambda: wording.give("job_replace=true"), "set job_replace=true", "pass --replace"),
        (
            lambda: wording.with_remedy("b has no path to a", "no_path"),
            "b has no path to a. Run doctor.yml.",
            "b has no path to a. Run `wiretrain doctor -i 'my fleet'`.",
        ),
        (lambda: wording.with_remedy("No file 'site.yml'", None), "No file 'site.yml'", "No file 'site.yml'"),
        (
            lambda: wording.same_command_with("all,!b", "job_min_nodes=1"),
            "run the same command with `-e 'job_hosts=all,!b' -e job_min_nodes=1`",
            "run the same command with `'--hosts=all,!b' -e job_min_nodes=1`",
        ),
    ],
)
def test_remedies_are_in_the_users_own_form(typed, word, playbook, command):
    assert word() == playbook
    typed()
    assert word() == command


def test_the_line_that_goes_on_without_a_host_is_spelled_out(typed):
    typed(["run", "-d"], ["--", "a.py", "two words"])

    assert wording.same_command_with("a") == "run `wiretrain run -d --hosts=a -- a.py 'two words'`"


def test_only_the_wording_module_names_a_playbook_or_a_variable_that_has_an_option():
    playbooks = "|".join(path.stem for path in (ROOT / "playbooks").glob("*.yml"))
    named = re.compile(rf"\b({playbooks})\.yml|\b(job_(rerun|replace|queue)|doctor_load)=true")
    sources = (path for part in SPEAKING for path in (ROOT / "plugins" / part).rglob("*.py"))
    found = [
        f"{path.name}:{node.lineno}"
        for path in sources
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and " " in str(node.value) and named.search(str(node.value))
    ]

    assert {place.partition(":")[0] for place in found} == {"wording.py"}, found
