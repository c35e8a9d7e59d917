"""The rules of the design that import-linter cannot see."""

import ast
import re
import subprocess
from pathlib import Path

import click

from wiretrain.main import main

from ..pythons import OLDEST_ON_HOSTS, python

ROOT = Path(__file__).parents[2]
SOURCES = [path for top in ("plugins", "train", "cli") for path in (ROOT / top).rglob("*.py")]


def private_names(path):
    """Those that the file uses, and does not itself assign or define."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    return {node.attr for node in attributes if re.match("_[a-z]", node.attr)} - own - {"_replace"}


def verbs(command):
    """Each as its words, such as ("lab", "up")."""
    if not isinstance(command, click.Group):
        return [()]
    context = click.Context(command)
    names = command.list_commands(context)
    return [(name, *rest) for name in names for rest in verbs(command.get_command(context, name))]


def commands_of_journeys():
    """The literal words with which the journeys and their lab call the command."""
    for path in (ROOT / "tests/fleet").glob("*.py"):
        for test in ast.parse(path.read_text()).body:
            marks = map(ast.unparse, getattr(test, "decorator_list", []))
            if getattr(test, "name", "") == "lab_in" or "pytest.mark.journey" in marks:
                for call in (node for node in ast.walk(test) if isinstance(node, ast.Call)):
                    if ast.unparse(call.func).rpartition(".")[2] in ("cli", "cli_command", "wiretrain"):
                        yield tuple(getattr(word, "value", None) for word in call.args)


def test_the_journeys_call_every_verb():
    called = {words[:length] for words in commands_of_journeys() for length in (1, 2)}

    assert set(verbs(main)) - called == set(), "Call it in one of the journeys in tests/fleet."


def test_only_the_adapter_touches_ansibles_private_attributes():
    users = {path.name for path in (ROOT / "plugins").rglob("*.py") if private_names(path)}

    assert users == {"internals.py"}


def test_no_source_file_is_a_link_or_passes_untyped_mappings():
    assert [path for path in SOURCES if path.is_symlink() or "dict[str, Any]" in path.read_text()] == []


def test_all_that_runs_on_a_node_compiles_with_its_oldest_python():
    program = "import sys; [compile(open(path).read(), path, 'exec') for path in sys.argv[1:]]"

    subprocess.run([python(OLDEST_ON_HOSTS), "-c", program, *(ROOT / "train").rglob("*.py")], check=True)


def test_one_range_of_ansible_is_declared_everywhere():
    texts = ((ROOT / name).read_text() for name in ("pyproject.toml", "requirements.txt", "meta/runtime.yml"))
    ranges = {re.search(r"ansible\W.*>=(2\.\d+)[.0]*,<(2\.\d+)", text).groups() for text in texts}

    assert len(ranges) == 1
