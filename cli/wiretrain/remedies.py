"""The collection's messages name playbooks and variables. A user of the command is told its own words."""

from __future__ import annotations

import re
import shlex
from typing import NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.published import SAME_COMMAND_WITH

VERBS = {"provision": "up", "site": "run", "teardown": "down", "rotate_keys": "rotate-keys"}
PLAYBOOKS = "provision|site|teardown|rotate_keys|stop|status|doctor|logs|jobs|push|readmit|stacks"
# Only after these words, so that a file of the same name in the job's own output is left alone.
PLAYBOOK = re.compile(rf"\b((?:[Rr]un|[Ss]ee|or|with|and|up\.) )({PLAYBOOKS})\.yml\b(?![/'\"])")
FLAGS = {
    r"\bjob_rerun=true": "--rerun",
    r"\bjob_replace=true": "--replace",
    r"\bjob_queue=true": "--queue",
    r"\bjob_name=NAME": "--name NAME",
    r"\bdoctor_load=true": "--load",
    r"\bpush_src ": "The folder ",
    r"(?<=through )job_command": "--command",
}


class Line(NamedTuple):
    """A command line, cut where its options end."""

    options: list[str]
    script: list[str]


def translate(text: str, place: str = "", typed: Line | None = None) -> str:
    """`place` holds the options with which the user has named the inventory."""

    def verb(match: re.Match[str]) -> str:
        words = filter(None, ["wiretrain", VERBS.get(match[2], match[2]), place])
        return f"{match[1]}`{' '.join(words)}`"

    def again(match: re.Match[str]) -> str:
        words = shlex.split(
            match[1].replace("-e job_hosts=", "--hosts=").replace("-e 'job_hosts=", "'--hosts=")
        )
        if typed is None:
            return f"{SAME_COMMAND_WITH} `{shlex.join(words)}`"
        return f"run `{shlex.join([*typed.options, *words, *typed.script])}`"

    for variable, flag in FLAGS.items():
        text = re.sub(variable, flag, re.sub(f"set (?={variable})", "pass ", text))
    return re.sub(
        f"{SAME_COMMAND_WITH} `((?:-e (?:[^\\s'`]+|'[^'`]+') ?)+)`", again, PLAYBOOK.sub(verb, text)
    )
