"""The imports with which a script begins, as far as they may run ahead of it."""

from __future__ import annotations

import ast
import os
import sys
import warnings
from importlib.machinery import PathFinder
from itertools import takewhile

# Other packages may use the GPU, the network or the job's files as they are imported.
LIBRARIES = ("numpy", "torch")
STANDARD = [folder := os.path.dirname(os.__file__), os.path.join(folder, "lib-dynload")]


def leading(script: str) -> list[str]:
    """As statements. There are none unless they reach torch, as nothing else is worth a process."""
    with open(script, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python gives them when it runs the script.
        module = ast.parse(file.read())
    body = module.body[ast.get_docstring(module) is not None :]
    statements = list(takewhile(_may_run_ahead, (part for each in body for part in _split(each))))
    return [ast.unparse(each) for each in statements] if "torch" in map(_package, statements) else []


def _split(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.Import):
        return [ast.Import([name]) for name in statement.names]
    return [statement]


def _package(statement: ast.stmt) -> str:
    if isinstance(statement, ast.Import):
        return statement.names[0].name.partition(".")[0]
    if isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
        return statement.module.partition(".")[0]
    return ""


def _may_run_ahead(statement: ast.stmt) -> bool:
    name = _package(statement)
    return bool(
        name and (name in (*LIBRARIES, *sys.builtin_module_names) or PathFinder.find_spec(name, STANDARD))
    )
