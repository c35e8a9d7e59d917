"""Prints docs/variables.md from the roles' argument specs. `make docs` runs it."""

from __future__ import annotations

import json
import re

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.adapter import variables

INTRODUCTION = """\
# Variables

<!-- `make docs` writes this page from roles/*/meta/argument_specs.yml. -->

Set these in the inventory, in `group_vars` or `host_vars` beside it, or with `-e`. A play's `vars` are not
read. Null or an empty value means the default. Relative paths count from the folder in which you run the
command. `mesh_name`, `mesh_subnet`, `mesh_mtu` and `mesh_remove` must be equal on all hosts, and so must the
`job_` variables other than `job_env`, `job_secrets` and `job_procs`.
"""


def page() -> str:
    lines = [INTRODUCTION]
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
