"""`wiretrain init`: approve the hosts' SSH keys, and write a first inventory."""

import ast
import re
import shlex
from collections import Counter
from enum import Enum, auto
from pathlib import Path

import click

from wiretrain import sshlines
from wiretrain.hostkeys import Destination, Route, SSHError, fetch_key, find_route, known_keys, remember
from wiretrain.options import DEFAULT_INVENTORY

# To Ansible, these are groups or the controller itself.
RESERVED_NAMES = {"all", "ungrouped", "gpus", "coordinator", "localhost", "127.0.0.1"}

INVENTORY = """\
# A wiretrain inventory. To train on it: wiretrain run -i THIS_FILE
#
# Settings for one host go after its name:
#   node_gpus=2                     how many GPUs to use (default: all); 0 trains on the CPU
#   mesh_endpoint=a.example:51820   the UDP address that peers dial (default: where SSH connects)
#   mesh_endpoint=none              this host takes no inbound UDP, so it dials its peers

# The hosts that train. Node ranks follow this order.
[gpus]
{trainers}

# Optional: one host that holds the rendezvous and does not train.
[coordinator]
{coordinator}

# Settings for every host. Without a job_script, the bundled GPT example runs.
[all:vars]
{ssh_args}# job_src=path/to/your/code
# job_script=train.py
# job_args=--epochs 3
# node_image=registry.example/team/pytorch:latest
# node_requirements=path/to/requirements.txt
# mesh_port=51820
# mesh_subnet=10.100.10.0/24
"""


class Verdict(Enum):
    TRUSTED = auto()
    UNCHECKED = auto()
    REFUSED = auto()


class Init(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, sshlines.joined(args))


@click.command(cls=Init)
@click.argument("hosts", metavar="HOST...", nargs=-1, required=True, type=sshlines.parse)
@click.option(
    "--coordinator",
    metavar="HOST",
    type=sshlines.parse,
    help="A host that holds the rendezvous and does not train.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    default=DEFAULT_INVENTORY,
    show_default=True,
    help="The inventory to write.",
)
@click.option(
    "-F",
    "--ssh-config",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="An SSH config to use instead of ~/.ssh/config, now and in the inventory.",
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.FloatRange(0, 3600, min_open=True),
    default=10,
    show_default=True,
    help="How long to wait for each host.",
)
@click.option("-y", "--yes", is_flag=True, help="Approve new host keys without asking; never changed ones.")
@click.option("--force", is_flag=True, help="Replace an inventory that already has hosts or settings.")
def init(
    *,
    hosts: tuple[Destination, ...],
    coordinator: Destination | None,
    output: Path,
    ssh_config: Path | None,
    timeout: float,
    yes: bool,
    force: bool,
) -> None:
    """Write an inventory, and approve new hosts' SSH keys.

    Each HOST is an alias from your SSH config, a name, an address, [user@]host[:port], or the ssh line
    that a provider shows. An IPv6 address with a port goes in brackets. Node ranks follow the order given.
    """
    if ssh_config and (not str(ssh_config).isprintable() or re.search(r"\{[{%#]", str(ssh_config))):
        raise click.UsageError(f"An inventory cannot hold the path {str(ssh_config)!r}. Move the SSH config.")
    if not force and _has_content(output):
        raise click.ClickException(
            f"{output} already has hosts or settings. Edit it, choose another --output, or pass --force."
        )
    routes = _find_routes([*hosts, coordinator] if coordinator else [*hosts], config=ssh_config)
    lines = _host_lines(routes)

    verdicts: dict[Route, Verdict] = {}
    refused = [
        str(route.destination)
        for route in routes
        if _review_route(route, verdicts, yes=yes, timeout=timeout) is Verdict.REFUSED
    ]
    if refused:
        raise click.ClickException(f"Not trusted: {', '.join(refused)}. {output} was not written.")

    text = INVENTORY.format(
        trainers="\n".join(lines[: len(hosts)]),
        coordinator=lines[-1] if coordinator else "# hub.example",
        ssh_args=f"ansible_ssh_common_args=-F {shlex.quote(str(ssh_config))}\n" if ssh_config else "",
    )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise click.ClickException(f"Cannot write {output}: {error}") from error
    place = "" if str(output) == DEFAULT_INVENTORY else f"-i {shlex.quote(str(output))} "
    click.echo(f"Wrote {output}. Next: wiretrain run {place}train.py")


def _has_content(inventory: Path) -> bool:
    """Whether the file holds more than comments and empty groups."""
    lines = inventory.read_text("utf-8-sig", errors="replace").splitlines() if inventory.is_file() else []
    return not all(re.fullmatch(r"\s*(\[[\w:-]+\])?\s*([#;].*)?", line) for line in lines)


def _find_routes(destinations: list[Destination], *, config: Path | None) -> list[Route]:
    routes: dict[object, Route] = {}
    for destination in destinations:
        try:
            route = find_route(destination, config=config)
        except (SSHError, ValueError, OSError) as error:
            raise click.ClickException(f"{destination}: cannot read its SSH settings: {error}") from error
        first = routes.setdefault((route.hostname, route.port, route.proxy), route)
        if first is not route:
            raise click.UsageError(f"{first.destination} and {destination} are the same host. Name it once.")
    return list(routes.values())


def _host_lines(routes: list[Route]) -> list[str]:
    """One entry for each host. An alias stays an alias, so later edits to the SSH config apply."""
    uses = Counter(route.destination.host for route in routes)
    lines: dict[str, str] = {}
    for number, route in enumerate(routes, 1):
        host = route.destination.host
        # A name is also a folder of results and a --limit pattern, in which a colon separates hosts.
        name = "host-" + host.replace(":", "-") if ":" in host or host in RESERVED_NAMES else host
        if route.destination.is_from_line:  # So that it keeps its name when it gets another address.
            name = f"gpu{number}"
        elif uses[host] > 1:  # Several machines behind one address.
            name += f"-{route.port}"
        if name in lines:
            raise click.UsageError(f"Two hosts would be named {name}. Give one of them an SSH alias.")

        words = [name]
        if name != host:
            words.append(f"ansible_host={_as_text(host)}")
        if route.destination.user:
            words.append(f"ansible_user={_as_text(route.destination.user)}")
        if route.destination.port:
            words.append(f"ansible_port={route.destination.port}")
        if route.destination.key:
            words.append(f"ansible_ssh_private_key_file={shlex.quote(route.destination.key)}")
        if route.proxy:
            words.append(" # SSH goes through a proxy and WireGuard cannot: this may need a mesh_endpoint")
        lines[name] = " ".join(words)
    return list(lines.values())


def _as_text(value: str) -> str:
    """Ansible reads a host's variable as a Python literal where it can, so `1e3` needs two quotings."""
    try:
        ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return value
    return f'"{value!r}"'


def _review_route(route: Route, verdicts: dict[Route, Verdict], *, yes: bool, timeout: float) -> Verdict:
    """Review a host's key after those of its jump hosts, asking about each only once."""
    if route not in verdicts:
        if route.jump and _review_route(route.jump, verdicts, yes=yes, timeout=timeout) is Verdict.REFUSED:
            _warn(route, f"not contacted, as its jump host {route.jump.destination} is not trusted.")
            verdicts[route] = Verdict.REFUSED
        else:
            verdicts[route] = _review_key(route, yes=yes, timeout=timeout)
    return verdicts[route]


def _review_key(route: Route, *, yes: bool, timeout: float) -> Verdict:
    known = known_keys(route)
    pinned = [entry for entry in known if not entry.marker]
    try:
        key = fetch_key(route, prefer={entry.kind for entry in pinned}, timeout=timeout)
    except SSHError as error:
        _warn(
            route,
            f"unreachable at {route.hostname} port {route.port} ({error}), so its key is unchecked. "
            "Once it is up, connect to it with ssh, or repeat this command with --force.",
        )
        return Verdict.UNCHECKED

    shown = f"{key.get_name()} key {key.fingerprint}"
    matches = {entry.marker: entry for entry in known if entry.base64 == key.get_base64()}
    if revoked := matches.get("@revoked"):
        _warn(route, f"its {shown} is revoked in {revoked.file}. Give the host a new key.")
        return Verdict.REFUSED
    if matches.get(""):
        click.echo(f"{route.destination}: known {shown}")
        return Verdict.TRUSTED
    if pinned:
        forget = shlex.join(["ssh-keygen", "-R", route.key_name, "-f", str(pinned[0].file)])
        _warn(
            route,
            f"its host key has changed to the {shown}. Someone may be intercepting the connection. "
            f"If the host was reinstalled, run: {forget}",
        )
        return Verdict.REFUSED
    if any(entry.marker == "@cert-authority" for entry in known):
        click.echo(f"{route.destination}: a certificate authority covers it, which ssh checks on connecting")
        return Verdict.UNCHECKED
    if route.new_keys_file is None:
        _warn(route, f"its {shown} cannot be kept. Set UserKnownHostsFile to a file in your SSH config.")
        return Verdict.UNCHECKED

    click.echo(f"{route.destination}: new {shown}")
    if not (yes or click.confirm("  Trust this key?")):
        return Verdict.REFUSED
    try:
        remember(route, key, file=route.new_keys_file)
    except OSError as error:
        raise click.ClickException(f"{route.destination}: cannot keep its key: {error}") from error
    click.echo(f"  Added to {route.new_keys_file}")
    return Verdict.TRUSTED


def _warn(route: Route, message: str) -> None:
    click.secho(f"{route.destination}: {message}", fg="yellow", err=True)
