"""What `run` and `train` take: a script with its own arguments, as torchrun does, or a command."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.published import Typed

from .options import Target, note_invocation

# The first word that is no option ends the options.
CONTEXT = {"allow_interspersed_args": False}
USAGE = "[SCRIPT [ARG...]]"
VALUES = ("hosts", "checkpoint_dir", "compression", "procs", "max_restarts")  # Each sets job_NAME.
SWITCHES: dict[str, dict[str, object]] = {
    "detach": {"job_wait": False},
    "queue": {"job_queue": True},
    "rerun": {"job_rerun": True},
    "replace": {"job_replace": True},
    "resume": {"job_resume": "always", "job_rerun": True},
    "fresh": {"job_resume": "never"},
    "islands": {"job_islands": True},
}


def launching(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of a launch. It goes below `targeted`."""

    @click.option("-m", "--module", is_flag=True, help="Run SCRIPT as a module, as python -m does.")
    @click.option(
        "--command", "shell", help="A shell command to run once on each trainer, in place of a script."
    )
    @click.option("--env", multiple=True, metavar="K=V", help="An environment variable. Repeatable.")
    @click.option("--secret", multiple=True, metavar="K", help="A secret from your environment. Repeatable.")
    @click.option("-d", "--detach", is_flag=True, help="Return once the job runs.")
    @click.option("--hosts", metavar="N|PATTERN", help="So many free trainers, or those that match.")
    @click.option("--queue", is_flag=True, help="Wait for busy hosts, in order of arrival.")
    @click.option("--rerun", is_flag=True, help="Repeat a job that succeeded or was stopped.")
    @click.option("--replace", is_flag=True, help="Stop a different job that is running.")
    @click.option("--resume", is_flag=True, help="Continue the latest run of this name, whatever differs.")
    @click.option("--fresh", is_flag=True, help="Begin a new run, and leave the earlier ones whole.")
    @click.option(
        "--checkpoint-dir", metavar="PATH", help="Where the script saves, to keep that on all hosts."
    )
    @click.option("--compression", metavar="METHOD", help="none, fp16, bf16, powersgd or diloco.")
    @click.option("--islands", is_flag=True, help="Let each host train at its own pace.")
    @click.option("--nproc-per-node", "--nproc_per_node", "procs", metavar="N", help="Workers on each host.")
    @click.option("--max-restarts", "--max_restarts", metavar="N", help="How many failures the job outlives.")
    @click.argument("words", nargs=-1, metavar=USAGE, shell_complete=lambda *_: [CompletionItem("", "file")])
    @functools.wraps(command)
    def wrapper(target: Target, words: tuple[str, ...], **given: Any) -> None:
        variables = _entry(words, is_module=given.pop("module"), shell=given.pop("shell"))
        typed = Typed(
            env=dict(map(_assignment, given.pop("env"))),
            secrets=list(map(_secret, given.pop("secret"))),
            folder=os.getcwd() if variables else None,
        )
        if given["resume"] and given["fresh"]:
            raise click.UsageError("Choose either --resume or --fresh.")
        variables |= {f"job_{name}": value for name in VALUES if (value := given.pop(name)) is not None}
        if variables.get("job_procs") in ("auto", "gpu"):  # torchrun's words for what is the default here.
            variables["job_procs"] = None
        for flag, setting in SWITCHES.items():
            variables |= setting if given.pop(flag) else {}
        _note_line(target, words)
        command(target.setting(**variables, wiretrain_typed=typed), **given)

    return wrapper


def _note_line(target: Target, words: tuple[str, ...]) -> None:
    """Keep the user's own command line for remedies that repeat it, unless it may hold a secret."""
    options = sys.argv[1 : len(sys.argv) - len(words)]
    if not any(re.search(r"secret|pass|token|key", word, re.I) and "=" in word for word in options):
        end = len(options) - (options[-1:] == ["--"])
        script = [*options[end:], *words]
        note_invocation({"inventory": target.inventory, "options": options[:end], "script": script})


def _entry(words: tuple[str, ...], *, is_module: bool, shell: str | None) -> dict[str, object]:
    """What the command line names takes the place of whatever the files name."""
    nothing: dict[str, object] = dict.fromkeys(("job_script", "job_module", "job_command"))
    if shell is not None:
        if words or is_module or not shell.strip():
            raise click.UsageError("--command takes the whole command as one word, in quotes, and no script.")
        return {**nothing, "job_command": shell, "job_args": []}
    if not words:
        if is_module:
            raise click.UsageError("-m needs the name of a module.")
        return {}
    first, *arguments = words
    if not is_module:
        _check_script(first)
    entry = {"job_module": first} if is_module else {"job_script": _within_folder(first)}
    return {**nothing, **entry, **({"job_args": arguments} if arguments else {})}


def _check_script(word: str) -> None:
    is_launcher = word in ("python", "python3", "torchrun", "accelerate", "deepspeed", "bash", "sh", "uv")
    if not word.strip() or word.endswith(".sh") or (is_launcher and not Path(word).exists()):
        raise click.UsageError(
            f"{word!r} is no Python script. Name the script alone, or use --command '...'."
        )


def _within_folder(script: str) -> str:
    """Any other absolute path lies in the image."""
    path, here = Path(script), Path.cwd()
    if path.is_absolute() and path.parent.resolve().is_relative_to(here):
        return str(path.parent.resolve().relative_to(here) / path.name)
    return script


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise click.UsageError(f"--env {name} lacks a value. Write --env {name}=VALUE.")
    return name, value


def _secret(name: str) -> str:
    if "=" in name:
        name = name.partition("=")[0]
        raise click.UsageError(f"--secret takes only a name. Export {name}, and write --secret {name}.")
    if not os.environ.get(name):
        raise click.UsageError("A --secret names a variable that is not set in your environment. Export it.")
    return name
