"""Tells the user what is happening: through Ansible's display, or the wiretrain command's if it listens."""

from __future__ import annotations

import fcntl
import json
import os
from typing import Any

from ansible.utils.display import Display

# Names a pipe that takes one JSON object a line.
LISTENER = "WIRETRAIN_EVENTS"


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
        lines = (line.split(" ", 2) for line in text.split("\n")[:-1])
        Display().display("\n".join(f"[{host} {source}] {words}" for _, source, words in lines))


def _send(event: dict[str, Any]) -> bool:
    if LISTENER not in os.environ:
        return False
    with open(os.environ[LISTENER], "a", encoding="utf-8") as pipe:
        fcntl.flock(pipe, fcntl.LOCK_EX)  # Each host has a process of its own.
        pipe.write(json.dumps(event) + "\n")
    return True
