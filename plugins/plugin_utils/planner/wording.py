"""Words a remedy for the front that the user has used: a playbook, or the wiretrain command.

Code on the controller writes, for example, f"Run {wording.verb('provision')}." Code on a host or a node
cannot know the front. It gives the cause and a reason code, and the controller adds `remedy(reason)`.
"""

from __future__ import annotations

import os
import shlex

from ...module_utils.contract.published import INVOCATION, Invocation
from ...module_utils.contract.schema import parse

# The playbooks whose verb has another name.
VERBS = {"provision": "up", "site": "run", "teardown": "down", "rotate_keys": "rotate-keys"}
OPTIONS = {
    "job_rerun=true": "--rerun",
    "job_replace=true": "--replace",
    "job_queue=true": "--queue",
    "job_name=NAME": "--name NAME",
    "job_resume=always": "--resume",
    "job_resume=never": "--fresh",
    "job_compression=bf16": "--compression bf16",
    "job_compression=diloco": "--compression diloco",
    "job_islands=true": "--islands",
    "push_replace=true": "--replace",
    "wiretrain_launch=N": "--launch N",
    "job_command": "--command",
    "doctor_load=true": "--load",
}


def is_command() -> bool:
    return INVOCATION in os.environ


def either(*, playbook: str, command: str) -> str:
    return command if is_command() else playbook


def verb(playbook: str) -> str:
    """provision.yml, or `wiretrain up -i INVENTORY`."""
    if not (typed := _invocation()):
        return f"{playbook}.yml"
    return f"`{shlex.join(['wiretrain', VERBS.get(playbook, playbook), *typed['inventory']])}`"


def option(assignment: str) -> str:
    """job_replace=true, or --replace."""
    return either(playbook=assignment, command=OPTIONS[assignment])


def launch(launch_id: str) -> str:
    return option("wiretrain_launch=N").replace("N", launch_id)


def give(*assignments: str) -> str:
    """As an instruction: set job_replace=true, or pass --replace."""
    return f"{either(playbook='set', command='pass')} {' or '.join(map(option, assignments))}"


def same_command_with(job_hosts: str, *assignments: str) -> str:
    words = [f"--hosts={job_hosts}"] if is_command() else ["-e", f"job_hosts={job_hosts}"]
    return _same_command([*words, *(word for assignment in assignments for word in ("-e", assignment))])


def same_command_as(assignment: str) -> str:
    return _same_command([OPTIONS[assignment]] if is_command() else ["-e", assignment])


def _same_command(words: list[str]) -> str:
    """As an instruction. For the command it spells out the whole line, ready to be pasted."""
    typed = _invocation()
    if typed and typed["options"]:
        return f"run `{shlex.join(['wiretrain', *typed['options'], *words, *typed['script']])}`"
    return f"run the same command with `{shlex.join(words)}`"


def remedy(reason: str | None) -> str:
    """What to do about a host's or a node's reason code. Empty if the cause says it all."""
    remedies = {
        "not_provisioned": f"Run {verb('provision')}.",
        "other_release": f"Run {verb('provision')} with the newest wiretrain.",
        "no_path": f"Run {verb('doctor')}.",
        "gpu_lost": f"See {verb('status')}; the host may need a reboot.",
        "nested_launcher": f"Run it through {option('job_command')} instead.",
    }
    return remedies.get(reason or "", "")


def node_is_down() -> str:
    return with_remedy("its node is not running.", "not_provisioned")


def with_remedy(cause: str, reason: str | None) -> str:
    advice = remedy(reason)
    return f"{cause.rstrip('.')}. {advice}" if advice else cause


def _invocation() -> Invocation | None:
    return parse(Invocation, os.environ[INVOCATION]) if is_command() else None
