"""Prints docs/variables.md from the roles' argument specs. `make docs` runs it."""

from __future__ import annotations

import json
import re

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.adapter import variables
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.settings import JOB_PER_HOST, MESH_WIDE

INTRODUCTION = """\
# Variables

<!-- `make docs` writes this page from roles/*/meta/argument_specs.yml. -->

Set these in the inventory, in `group_vars` or `host_vars` beside it, or with `-e`. A play's `vars` are not
read. Null or an empty value means the default. Relative paths count from the folder in which you run the
command. {mesh_wide} must be equal on all hosts, and so must the
`job_` variables other than {job_per_host}.
"""


def names(variables: tuple[str, ...]) -> str:
    *others, last = (f"`{name}`" for name in variables)
    return f"{', '.join(others)} and {last}"


def page() -> str:
    lines = [INTRODUCTION.format(mesh_wide=names(MESH_WIDE), job_per_host=names(JOB_PER_HOST))]
    for role in variables.ROLES:
        lines += [f"## The {role} role", "", "| Variable | Type | Default | Meaning |", "|---|---|---|---|"]
        for name, option in variables.role_options(role).items():
            default = option.get("default")
            shown = "" if default in (None, [], {}) else f"`{json.dumps(default).strip(chr(34))}`"
            meaning = re.sub(r"\b[COV]\(([^)]*)\)", r"`\1`", option["description"])
            lines.append(f"| `{name}` | {option['type']} | {shown} | {meaning} |")
        lines.append("")
    return "\n".join(lines).rstrip()


if __name__ == "__main__":
    print(page())
