"""The rules of the design that import-linter cannot see."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = [path for top in ("plugins", "train", "cli") for path in (ROOT / top).rglob("*.py")]


def private_names(path):
    """Those that the file uses, and does not itself assign or define."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    return {node.attr for node in attributes if re.match("_[a-z]", node.attr)} - own - {"_replace"}


def test_only_the_adapter_touches_ansibles_private_attributes():
    users = {path.name for path in (ROOT / "plugins").rglob("*.py") if private_names(path)}

    assert users == {"internals.py"}


def test_no_source_file_is_a_link_or_passes_untyped_mappings():
    assert [path for path in SOURCES if path.is_symlink() or "dict[str, Any]" in path.read_text()] == []


def test_one_range_of_ansible_is_declared_everywhere():
    texts = ((ROOT / name).read_text() for name in ("pyproject.toml", "requirements.txt", "meta/runtime.yml"))
    ranges = {re.search(r"ansible\W.*>=(2\.\d+)[.0]*,<(2\.\d+)", text).groups() for text in texts}

    assert len(ranges) == 1
