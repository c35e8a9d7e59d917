"""The verbs that lead into nodes over SSH, with Ansible's settings for their hosts."""

from __future__ import annotations

import os
import re
import shlex
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import click

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.published import Access

from .options import Target, host_names, targeted
from .playbook import run_playbook
from .progress import Quiet

PARALLEL_HOSTS = 64


def _access(target: Target, pattern: str) -> dict[str, Access]:
    found = run_playbook("access", target.plus("--limit", pattern), Quiet()).get("wiretrain_access")
    if not found:
        raise click.ClickException(f"{pattern} matches no host of the fleet.")
    return found


@click.command("exec")
@targeted
@click.option("--root", is_flag=True, help="Run as root, who can read the key and alter the tunnel.")
@click.argument("pattern", shell_complete=host_names)
@click.argument("command", nargs=-1)
def exec_(target: Target, root: bool, pattern: str, command: tuple[str, ...]) -> None:
    """Run COMMAND, by default bash, in a node as a worker would: wiretrain exec PATTERN -- COMMAND

    For any PATTERN but one host's name, each line is labelled with its host, and the command gets no input.
    """
    found = _access(target, pattern)
    if list(found) == [pattern]:
        terminal = sys.stdin.isatty() and sys.stdout.isatty()
        words = _ssh(found[pattern], command or ("bash",), root=root, terminal=terminal)
        os.execvp(words[0], words)
    if not command:
        raise click.UsageError(f"A shell needs the name of one host. {pattern} matches {listed(found)}.")
    with ThreadPoolExecutor(PARALLEL_HOSTS) as pool:
        commands = (_ssh(access, command, root=root, terminal=False) for access in found.values())
        statuses = dict(zip(found, pool.map(_run_labelled, found, commands), strict=True))
    for host, status in statuses.items():
        if status:
            click.secho(f"{host}: exited with status {status}", fg="red", err=True)
    sys.exit(next(filter(None, statuses.values()), 0))


def _ssh(access: Access, command: tuple[str, ...], *, root: bool, terminal: bool) -> list[str]:
    enter = access["enter_with_terminal"] if terminal else access["enter"]
    remote = shlex.join([*enter, *([] if root else access["as_worker"]), *command])
    ssh, *options = access["ssh"]
    return [ssh, "-t" if terminal else "-T", *options, f"{access['become']}{remote}"]


def _run_labelled(host: str, words: list[str]) -> int:
    def relay(lines: Iterable[bytes], err: bool) -> None:
        for line in lines:
            click.echo(f"[{host}] ".encode() + line.removesuffix(b"\n"), err=err)

    with subprocess.Popen(
        words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as ssh:
        errors = threading.Thread(target=relay, args=(ssh.stderr, True))
        errors.start()
        relay(ssh.stdout or (), False)
        errors.join()
    return ssh.returncode


@click.command()
@targeted
@click.argument("host", shell_complete=host_names)
@click.argument("ports", metavar="[LOCAL:]PORT")
def forward(target: Target, host: str, ports: str) -> None:
    """Serve a port of HOST's node on this machine's 127.0.0.1, until interrupted."""
    found = re.fullmatch(r"(?:(\d{1,5}):)?(\d{1,5})", ports, re.ASCII)
    local, port = (int(found[1] or found[2]), int(found[2])) if found else (0, 0)
    if not (0 < local < 65536 and 0 < port < 65536):
        raise click.UsageError(f"{ports} is no PORT or LOCAL:PORT, each from 1 to 65535.")
    try:
        socket.create_server(("127.0.0.1", local)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise click.ClickException(
            f"Cannot serve on port {local}: {reason}. Name another: LOCAL:{port}."
        ) from error
    if (access := _access(target.setting(wiretrain_port=port), host).get(host)) is None:
        raise click.ClickException(f"{host} is not the name of one host in the fleet.")
    assert access["port_forward"]
    if not access["port_forward"]["is_answered"]:
        click.secho(f"Warning: nothing listens on port {port} in {host}'s node yet.", fg="yellow", err=True)
    ssh, *options = access["ssh"]
    # ssh runs LocalCommand once it listens.
    ready = shlex.quote(f"http://127.0.0.1:{local} leads to port {port} of {host}. Ctrl-C ends that.")
    own = ["-N", f"-L127.0.0.1:{local}:{access['port_forward']['path']}", "-oClearAllForwardings=no"]
    own += ["-oPermitLocalCommand=yes", f"-oLocalCommand=echo {ready.replace('%', '%%')}"]
    os.execvp(ssh, [ssh, *own, *options])
