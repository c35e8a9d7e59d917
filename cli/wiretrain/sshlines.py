"""Reads the `ssh` line that a provider shows for a rented machine."""

import getopt
import re
import shlex
from dataclasses import replace
from pathlib import Path

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.logins import PROXY
from wiretrain.hostkeys import Destination

MEANINGLESS = "46ACNTXYaqtvxD:L:R:"  # For a person's own login: a terminal, an agent or a notebook's port.
PROXIES = ("ssh.runpod.io",)


def joined(arguments: list[str]) -> list[str]:
    """Make one argument of each line that was pasted without quotes. It ends at an option of ours."""
    found: list[str] = []
    is_in_line = False
    for word in arguments:
        if is_in_line := is_in_line and word not in ("ssh", "-y") and not word.startswith(("--", "ssh ")):
            found[-1] += f" {shlex.quote(word)}"
        else:
            found.append(word)
            is_in_line = word == "ssh"
    return found


def parse(text: str) -> Destination:
    """Such a line, or a plain destination."""
    destination = _parse_line(text.strip()) if re.match(r"\s*ssh\s", text) else Destination.parse(text)
    if destination.host.lower() in PROXIES:
        raise ValueError(f"{destination.host}: {PROXY}")
    return destination


def _parse_line(line: str) -> Destination:
    try:
        pairs, words = getopt.gnu_getopt(shlex.split(line)[1:], f"i:l:p:{MEANINGLESS}")
    except getopt.GetoptError as error:
        raise ValueError(f"{line!r}: {error}. Put such a setting in your SSH config") from error
    if len(words) != 1:
        raise ValueError(f"{line!r} must name one host and no command. Put each ssh line in quotes")
    options, named = dict(pairs), Destination.parse(words[0])
    if not re.fullmatch(r"[1-9]\d*", port := options.get("-p", "1"), re.ASCII):
        raise ValueError(f"the port of {line!r} is not between 1 and 65535")
    whole = Destination(
        named.host, options.get("-l", named.user), int(port) if "-p" in options else named.port
    )
    Destination.parse(str(whole))  # Which checks the user and the port.
    key = options.get("-i")
    if key and (not key.isprintable() or re.search(r"\{[{%#]", key)):
        raise ValueError(f"an inventory cannot hold the path {key!r}. Move the key")
    if key and not Path(key).expanduser().is_file():
        raise ValueError(f"there is no key {key}. Name the one that you gave the provider, or leave out -i")
    return replace(whole, key=key and str(Path(key).expanduser().absolute()), is_from_line=True)
