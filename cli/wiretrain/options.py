"""The options that every verb passes on to Ansible."""

from __future__ import annotations

import functools
import json
import os
import re
import subprocess
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import click

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.published import INVOCATION, Invocation

from . import project

DEFAULT_INVENTORY = "inventory/gpus"

# Flag, other spellings, help. Each takes a value and may be repeated.
VALUES = (
    ("--extra-vars", ("-e",), "Set variables: KEY=VALUE, JSON or @FILE."),
    ("--limit", ("-l",), "Change only the hosts that match."),
    ("--user", ("-u",), "The SSH user."),
    ("--private-key", (), "The SSH key."),
    ("--forks", (), "How many hosts to work on at once."),
    ("--vault-id", (), "A vault identity and its password file."),
    ("--vault-password-file", ("--vault-pass-file",), "A file that holds the vault password."),
    ("--become-method", (), "How to become root."),
    ("--become-password-file", ("--become-pass-file",), "A file that holds the sudo password."),
)
# Flag, other spellings, our prompt, and Ansible's.
PASSWORDS = (
    ("--ask-vault-pass", ("--ask-vault-password", "-J"), "Vault password", r"^Vault password.*:\s*$"),
    ("--ask-become-pass", ("-K",), "BECOME password", r"^BECOME password.*:\s*$"),
    ("--ask-pass", ("-k",), "SSH password", r"^SSH password:\s*$"),
)


@dataclass(frozen=True)
class Target:
    """Which hosts to work on, and how to get at them."""

    project_arguments: list[str]
    arguments: list[str]
    inventory: list[str]  # The -i options that the user has typed.
    verbosity: int = 0
    answers: dict[str, str] = field(default_factory=dict, repr=False)  # To Ansible's prompts.

    def plus(self, *arguments: str) -> Target:
        return replace(self, arguments=[*self.arguments, *arguments])

    def setting(self, **variables: object) -> Target:
        """Text stays text, whatever Jinja would make of it."""
        return self.plus("-e", json.dumps(_unsafe(variables))) if variables else self


def note_invocation(typed: Invocation) -> None:
    """Remedies are worded to match, both in this process and in the playbook's, which inherits it."""
    os.environ[INVOCATION] = json.dumps(typed)
    click.get_current_context().call_on_close(lambda: os.environ.pop(INVOCATION, None))


def _unsafe(value: object) -> object:
    if isinstance(value, dict):
        return {key: _unsafe(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unsafe, value))
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise click.UsageError(f"{value!r} is not UTF-8 text, which Ansible cannot carry.")
    return {"__ansible_unsafe": value} if isinstance(value, str) else value


def named(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command --name. It goes below `targeted`."""

    @click.option("--name", help="The job's name.")
    @functools.wraps(command)
    def wrapper(target: Target, name: str | None, **given: Any) -> None:
        if name == "":  # As from a shell variable that is not set. It must not stand for all names.
            raise click.UsageError("--name is empty.")
        command(target if name is None else target.setting(job_name=name, wiretrain_name=name), **given)

    return wrapper


def numbered(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command --launch. It goes below `targeted`."""

    @click.option(
        "--launch", metavar="N", help="This launch, whoever's it is, by its number or id in `jobs`."
    )
    @functools.wraps(command)
    def wrapper(target: Target, launch: str | None, **given: Any) -> None:
        command(target if launch is None else target.setting(wiretrain_launch=launch), **given)

    return wrapper


def host_names(context: click.Context, _: click.Parameter, begun: str) -> list[str]:
    """For the shell's completion."""
    sources = context.params.get("inventory") or project.read().inventories or (DEFAULT_INVENTORY,)
    ansible = [str(Path(sysconfig.get_path("scripts"), "ansible")), "all", "--list-hosts"]
    listing = subprocess.run(
        [*ansible, *(f"-i{each}" for each in sources)], capture_output=True, text=True, check=False
    )
    return [name for line in listing.stdout.splitlines()[1:] if (name := line.strip()).startswith(begun)]


def targeted(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command Ansible's options, as its first argument."""

    @functools.wraps(command)
    def wrapper(inventory: tuple[str, ...], verbose: int, **given: Any) -> None:
        typed, found = [word for source in inventory for word in ("-i", source)], project.read()
        inventory = inventory or found.inventories
        if not inventory and Path(DEFAULT_INVENTORY).exists():
            inventory = (DEFAULT_INVENTORY,)
        arguments = [f"{flag}={value}" for flag, _, _ in VALUES for value in given.pop(_name(flag))]
        answers = {}
        for flag, _, prompt, pattern in PASSWORDS:
            if given.pop(_name(flag)):
                arguments.append(flag)
                answers[pattern] = click.prompt(prompt, hide_input=True, err=True)
        for argument in arguments:
            if argument.startswith("--vault-id=") and argument.rpartition("@")[2].endswith("prompt"):
                raise click.UsageError("Use --ask-vault-pass to type a vault password.")
        sources = [word for source in inventory for word in ("-i", source)]
        note_invocation(Invocation(inventory=typed, options=[], script=[]))
        command(Target([*sources, *found.arguments], arguments, typed, verbose, answers), **given)

    options = [
        click.option(
            "-i",
            "--inventory",
            multiple=True,
            type=click.Path(),
            help=f"Repeatable. By default {DEFAULT_INVENTORY}.",
        ),
        *(
            click.option(flag, *others, _name(flag), multiple=True, help=text)
            for flag, others, text in VALUES
        ),
        *(
            click.option(flag, *others, _name(flag), is_flag=True, help=f"Ask for the {prompt}.")
            for flag, others, prompt, _ in PASSWORDS
        ),
        click.option("-b", "--become", is_flag=True, expose_value=False, hidden=True),  # The plays always do.
        click.option("-v", "--verbose", count=True, help="Show Ansible's own output. Repeatable."),
    ]
    decorated: Callable[..., None] = wrapper
    for option in reversed(options):
        decorated = option(decorated)
    return decorated


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")
