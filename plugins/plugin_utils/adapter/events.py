"""Tells the user what is happening: through Ansible's display, or the wiretrain command's if it listens."""

from __future__ import annotations

import json
import os
import socket

from ansible.utils.display import Display

from ...module_utils.contract.published import LISTENER, REDRAWS, Notice


def say(text: str) -> None:
    if not _send({"kind": "note", "text": text}):
        Display().display(text)


def warn(lines: list[str]) -> None:
    for line in lines:
        if not _send({"kind": "warning", "text": line}):
            Display().warning(line)


def log(host: str, text: str) -> None:
    """Pass on whole lines of a node's log, each `time source text`."""
    if not _send({"kind": "log", "host": host, "text": text}):
        lines = (line.partition(" ")[2].partition(" ") for line in text.split("\n")[:-1])
        Display().display("\n".join(f"[{host} {source}] {words}" for source, _, words in lines))


def redraws() -> bool:
    """Whether a terminal shows progress bars in place."""
    return LISTENER in os.environ and REDRAWS in os.environ


def draw(host: str, bars: dict[str, str]) -> None:
    """Replace all of a host's progress bars."""
    _send(
        {"kind": "bars", "host": host, "text": "\n".join(f"- {source} {bar}" for source, bar in bars.items())}
    )


def _send(event: Notice) -> bool:
    if LISTENER not in os.environ:
        return False
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[LISTENER])
        connection.sendall(json.dumps(event).encode() + b"\n")
        connection.recv(1)  # It hangs up when it has shown the event, which keeps things in order.
    return True
