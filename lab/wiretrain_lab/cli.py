"""`wiretrain lab`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from .errors import LabError
from .lab import DEFAULT_HOSTS, MAX_HOSTS, MAX_PODS, Lab


@click.group()
def lab() -> None:
    """Run a sealed fleet of SSH hosts on this machine."""


@lab.command()
@click.option(
    "--hosts",
    type=click.IntRange(0, MAX_HOSTS),
    default=DEFAULT_HOSTS,
    show_default=True,
    help="How many hosts to have at least.",
)
@click.option(
    "--pods",
    type=click.IntRange(0, MAX_PODS),
    default=0,
    help="How many pods to add: containers that offer only SSH, as rented ones do.",
)
def up(hosts: int, pods: int) -> None:
    """Start this folder's lab and write .lab/inventory."""
    with _current_lab() as current:
        current.up(hosts, pods)
        click.echo(f"The lab is up. Its inventory is {current.inventory.relative_to(current.folder)}.")


@lab.command()
@click.option("--purge", is_flag=True, help="Also delete the images, the cache and the private engine.")
def down(purge: bool) -> None:
    """Delete this folder's lab, with all that is on its hosts."""
    with _current_lab() as current:
        if purge:
            current.purge()
        else:
            current.down()
        click.echo("The lab is down.")


@contextmanager
def _current_lab() -> Iterator[Lab]:
    """The current folder's lab, with its progress and its errors shown on the terminal."""
    log, handler = logging.getLogger(__package__), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield Lab(Path.cwd())
    except LabError as error:
        raise click.ClickException(str(error)) from error
    finally:
        log.removeHandler(handler)
