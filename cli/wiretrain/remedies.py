"""The collection's messages name playbooks and variables. A user of the command is told its own words."""

from __future__ import annotations

import re

VERBS = {"provision": "up", "site": "run", "teardown": "down", "rotate_keys": "rotate-keys"}
PLAYBOOKS = "provision|site|teardown|rotate_keys|stop|status|doctor|logs|jobs|push"
# Only after these words, so that a file of the same name in the job's own output is left alone.
PLAYBOOK = re.compile(rf"\b((?:[Rr]un|[Ss]ee|or|with|and|up\.) )({PLAYBOOKS})\.yml\b(?![/'\"])")
FLAGS = {
    r"\bjob_rerun=true": "--rerun",
    r"\bjob_replace=true": "--replace",
    r"\bdoctor_load=true": "--load",
    r"\bpush_src ": "The folder ",
    r"(?<=through )job_command": "--command",
}


def translate(text: str, place: str = "") -> str:
    """`place` holds the options with which the user has named the inventory."""

    def verb(match: re.Match[str]) -> str:
        words = filter(None, ["wiretrain", VERBS.get(match[2], match[2]), place])
        return f"{match[1]}`{' '.join(words)}`"

    for variable, flag in FLAGS.items():
        text = re.sub(variable, flag, re.sub(f"set (?={variable})", "pass ", text))
    return PLAYBOOK.sub(verb, text)
