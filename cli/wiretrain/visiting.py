"""The verbs that lead into one node over SSH, with Ansible's settings for that host."""

from __future__ import annotations

import os
import re
import shlex
import socket
import sys

import click

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.published import Access

from .options import Target, host_names, targeted
from .playbook import run_playbook
from .progress import Quiet


def _access(target: Target, host: str) -> Access:
    access = run_playbook("access", target.plus("--limit", host), Quiet()).get("wiretrain_access")
    if access is None or access["host"] != host:
        raise click.ClickException(f"{host} is not the name of one host in the fleet.")
    return access


@click.command("exec")
@targeted
@click.option("--root", is_flag=True, help="Run as root, who can read the key and alter the tunnel.")
@click.argument("host", shell_complete=host_names)
@click.argument("command", nargs=-1)
def exec_(target: Target, root: bool, host: str, command: tuple[str, ...]) -> None:
    """Run COMMAND, by default bash, in HOST's node as a worker would: wiretrain exec HOST -- COMMAND"""
    access = _access(target, host)
    terminal = sys.stdin.isatty() and sys.stdout.isatty()
    docker = ["docker", "exec", "-it" if terminal else "-i", access["container"]]
    remote = shlex.join([*docker, *([] if root else access["as_worker"]), *(command or ["bash"])])
    ssh, *options = access["ssh"]
    os.execvp(ssh, [ssh, "-t" if terminal else "-T", *options, f"{access['become']}{remote}"])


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
    access = _access(target.setting(wiretrain_port=port), host)
    assert access["port_forward"]
    if not access["port_forward"]["is_answered"]:
        click.secho(f"Warning: nothing listens on port {port} in {host}'s node yet.", fg="yellow", err=True)
    ssh, *options = access["ssh"]
    # ssh runs LocalCommand once it listens.
    ready = shlex.quote(f"http://127.0.0.1:{local} leads to port {port} of {host}. Ctrl-C ends that.")
    own = ["-N", f"-L127.0.0.1:{local}:{access['port_forward']['path']}", "-oClearAllForwardings=no"]
    own += ["-oPermitLocalCommand=yes", f"-oLocalCommand=echo {ready.replace('%', '%%')}"]
    os.execvp(ssh, [ssh, *own, *options])
