"""The wiretrain.yml of the current folder."""

from __future__ import annotations

import difflib
import os
import re
from pathlib import Path
from typing import NamedTuple

import click
import yaml

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.published import PROJECT_FILE

MISNAMED = re.compile(r"\.?wire[-_]?train\.ya?ml(\.txt)?", re.I)


class Project(NamedTuple):
    arguments: list[str]  # For Ansible.
    inventories: tuple[str, ...]


def read() -> Project:
    path = Path(PROJECT_FILE)
    for name in () if path.exists() else filter(MISNAMED.fullmatch, sorted(os.listdir())):
        raise click.ClickException(f"{name} is not read. Rename it to {path}.")
    try:
        # Ansible reads the values. This loader takes its tags, such as !vault, for text.
        settings = yaml.load(path.read_bytes(), yaml.BaseLoader) if path.exists() else None
    except (OSError, yaml.YAMLError) as error:
        reason = str(error)
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:  # Its text quotes the line.
            reason = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise click.ClickException(f"Cannot read {path}: {reason}") from error
    if not settings:
        return Project([], ())
    if isinstance(settings, str) and settings.startswith("$ANSIBLE_VAULT"):
        settings = {}
    if not isinstance(settings, dict):
        raise click.ClickException(f"{path} must have lines such as `job_name: pretrain`.")
    for key in settings.keys() - {"inventory"}:
        if (
            key.lower() == "inventories"
            or difflib.SequenceMatcher(a=key.lower(), b="inventory").ratio() > 0.85
        ):
            raise click.ClickException(
                f"`{key}` in {path} means nothing to wiretrain. Did you mean `inventory`?"
            )
    named = settings.get("inventory") or []
    names = named if isinstance(named, list) else [named]
    if not all(isinstance(name, str) for name in names):
        raise click.ClickException(
            f"`inventory` in {path} must be the path of an inventory, or a list of those."
        )
    return Project([f"--extra-vars=@{path}"], tuple(names))
