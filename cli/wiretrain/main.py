"""The wiretrain command: one verb for each playbook."""

from __future__ import annotations

import json
import os
import pkgutil
import shlex
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import shell_complete

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.report import overview

from . import entry, metrics, visiting
from .logs import LiveLog, MergedLog
from .options import Target, host_names, named, numbered, targeted
from .playbook import run_playbook
from .progress import Progress, Quiet, print_blocks

MAX_FOLLOWED_HOSTS = 256
# These verbs, with paramiko, would nearly double the time that the others take to start.
SLOW_TO_IMPORT = {"init": "wiretrain.init:init", "lab": "wiretrain_lab.cli:lab"}
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
dry_run = click.option("--check", is_flag=True, help="Change nothing, and show what would change.")


class Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *SLOW_TO_IMPORT})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:  # Load them for a typo too, so that click can suggest one.
            for location in SLOW_TO_IMPORT.values():
                self.add_command(pkgutil.resolve_name(location))
        return super().get_command(ctx, cmd_name)


@click.group(cls=Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="wiretrain")
def main() -> None:
    """Train with PyTorch across GPU hosts on any networks, over WireGuard."""


def query(playbook: str, target: Target, *, even_if_failed: bool = False) -> Any:
    """Run a playbook quietly, and return the document that it publishes under its own name."""
    key = f"wiretrain_{playbook}"
    return dict(run_playbook(playbook, target, Quiet(), enough=key if even_if_failed else ""))[key]


def show(document: Any, blocks: Callable[[Any], Iterable[overview.Block]], *, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(document, indent=2))
    else:
        print_blocks(blocks(document))


def perform(playbook: str, target: Target, *, check: bool = False, launches: bool = False) -> None:
    try:
        with Progress(show_diffs=check) as progress:
            run_playbook(playbook, target.plus("--check", "--diff") if check else target, progress)
    except KeyboardInterrupt:
        advice = "Run the same command to finish the work."
        if launches:
            advice = (
                "A job that was launched keeps running.\n"
                f"  Attach: the same command, or wiretrain logs -f {shlex.join(target.inventory)}\n"
                f"  Stop:   wiretrain stop {shlex.join(target.inventory)}"
            )
        click.echo(f"\nInterrupted. {advice}", err=True)
        sys.exit(130)


@main.command(context_settings=entry.CONTEXT)
@targeted
@named
@entry.launching
@dry_run
def run(target: Target, check: bool) -> None:
    """Provision the fleet, then train. All that follows SCRIPT is the script's own, as with torchrun."""
    perform("site", target, check=check, launches=True)


@main.command()
@targeted
@dry_run
def up(target: Target, check: bool) -> None:
    """Prepare the hosts, the mesh and the containers, and verify them."""
    perform("provision", target, check=check)


@main.command(context_settings=entry.CONTEXT)
@targeted
@named
@entry.launching
@dry_run
def train(target: Target, check: bool) -> None:
    """Launch the job, follow it and fetch its results."""
    perform("train", target, check=check, launches=True)


@main.command()
@targeted
@named
@numbered
def stop(target: Target) -> None:
    """Stop this folder's job: SIGTERM, a grace period, then SIGKILL. Or take it out of the queue."""
    perform("stop", target)


@main.command()
@targeted
@named
@click.argument("hosts", nargs=-1, metavar="[HOST]...", shell_complete=host_names)
def readmit(target: Target, hosts: tuple[str, ...]) -> None:
    """Take back the hosts that an elastic job has left out after repeated failures."""
    perform("readmit", target.setting(wiretrain_readmit=list(hosts)))


@main.command()
@targeted
@named
@as_json
def stacks(target: Target, as_json: bool) -> None:
    """Show what each worker is doing now, with equal stacks grouped."""
    show(query("stacks", target), overview.stacks, as_json=as_json)


@main.command()
@targeted
@named
@numbered
def fetch(target: Target) -> None:
    """Fetch the logs and output of this folder's runs."""
    perform("fetch", target)


@main.command()
@targeted
@named
@numbered
@dry_run
@click.option("--dataset", metavar="NAME", help="Remove this dataset.")
def clean(target: Target, check: bool, dataset: str | None) -> None:
    """Show what takes room, and remove the ended runs that have been fetched, or else what is named."""
    perform("clean", target if dataset is None else target.setting(wiretrain_dataset=dataset), check=check)


@main.command("rotate-keys")
@targeted
def rotate_keys(target: Target) -> None:
    """Replace every WireGuard key. A running job carries on."""
    perform("rotate_keys", target)


@main.command()
@targeted
@dry_run
@click.option("--purge", is_flag=True, help="Also delete the runs, logs and datasets on the hosts.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def down(target: Target, check: bool, purge: bool, yes: bool) -> None:
    """Remove the containers and the keys."""
    target = target.plus("-e", "mesh_purge=true") if purge else target
    if not (yes or check):
        question = query("teardown", target.plus("--check"))
        if not question["confirmed"]:
            click.confirm(question["question"], abort=True, err=True)
    perform("teardown", target.plus("-e", "mesh_teardown=true"), check=check)


@main.command()
@targeted
@as_json
def plan(target: Target, as_json: bool) -> None:
    """Show the addresses and ranks that a fresh fleet would get. Contacts no host."""
    show(query("plan", target), overview.plan, as_json=as_json)


@main.command()
@targeted
@named
@as_json
@click.option("--prometheus", is_flag=True, help="Print metrics for node_exporter's textfile collector.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="-",
    help="With --json or --prometheus, replace this file atomically.",
)
def status(target: Target, as_json: bool, prometheus: bool, output: Path) -> None:
    """Show the nodes, their GPUs and links, and the job."""
    if as_json and prometheus:
        raise click.UsageError("Choose either --json or --prometheus.")
    document = query("status", target)
    if not (as_json or prometheus):
        print_blocks(overview.status(document))
        return
    try:
        with click.open_file(output, "w", atomic=True) as stream:
            stream.write(metrics.text(document) if prometheus else json.dumps(document, indent=2) + "\n")
    except OSError as error:
        raise click.FileError(str(output), error.strerror) from error


@main.command()
@targeted
@as_json
@click.option(
    "--parameters", metavar="COUNT", help="The model size to estimate a gradient exchange for: 1.3B."
)
@click.option("--load", is_flag=True, help="Test bandwidth and the all-reduce although a job is running.")
def doctor(target: Target, as_json: bool, parameters: str | None, load: bool) -> None:
    """Test every pair, every node and a real all-reduce, and say what to mend."""
    target = target.plus("-e", json.dumps({"doctor_parameters": parameters})) if parameters else target
    target = target.plus("-e", "doctor_load=true") if load else target
    if not as_json:
        perform("doctor", target)
        return
    document = query("doctor", target, even_if_failed=True)
    click.echo(json.dumps(document, indent=2))
    sys.exit(0 if document["ok"] else 1)


@main.command()
@targeted
@named
@numbered
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
@click.option("--host", "hosts", multiple=True, shell_complete=host_names, help="Only this host. Repeatable.")
@click.option("--rank", "ranks", multiple=True, type=click.IntRange(0), help="Only this rank. Repeatable.")
def logs(target: Target, follow: bool, hosts: tuple[str, ...], ranks: tuple[int, ...]) -> None:
    """Print the output of this folder's latest launch, from all ranks."""
    target = target.plus("--limit", ",".join(hosts)) if hosts else target
    if follow:
        target = target.plus("-e", "wiretrain_follow=true", f"--forks={MAX_FOLLOWED_HOSTS}")
    with (LiveLog if follow else MergedLog)(ranks) as log:
        run_playbook("logs", target, log)


@main.command()
@targeted
@as_json
def jobs(target: Target, as_json: bool) -> None:
    """List the queued, running and past launches."""
    show(query("jobs", target), overview.history, as_json=as_json)


@main.command()
@targeted
@dry_run
@click.option("--quick", is_flag=True, help="Trust files that have the right size and time.")
@click.option("--replace", is_flag=True, help="Replace a dataset that has come from another folder.")
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False))
@click.argument("name", required=False)
def push(target: Target, check: bool, quick: bool, replace: bool, folder: str, name: str | None) -> None:
    """Make /job/data/NAME on every trainer equal to DIR. NAME is by default the folder's."""
    target = target.setting(push_quick=True) if quick else target
    target = target.setting(push_replace=True) if replace else target
    perform("push", target.setting(push_src=f"{os.path.abspath(folder)}/", push_name=name), check=check)


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes verbs, options and hosts. Have your shell's start-up file eval it."""
    shell_complete(main, {}, "wiretrain", "_WIRETRAIN_COMPLETE", f"{shell}_source")


main.add_command(visiting.exec_)
main.add_command(visiting.forward)
