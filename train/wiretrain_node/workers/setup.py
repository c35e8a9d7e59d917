"""Runs job_setup so that it fails with the first of its commands that fails."""

from __future__ import annotations

import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator

BASH = "/bin/bash"  # Debian's sh has no pipefail.
START = """set -eo pipefail; trap '[ $? = 0 ] || echo "job_setup has failed in line $_line." >&2' EXIT; """
GUARD = re.compile(r"\s*(\[\[?|test|!)\s")  # As in `[ -d x ] && rm -r x`, which may well be false.


def strict(script: str) -> str:
    """`set -e` overlooks the failure of `a` in `a && b`, but not that of an `eval` of both."""
    parts, line = [START], 1
    for command in _commands(script):
        checked = command if GUARD.match(command) else f"eval {shlex.quote(command)}"
        parts.append(f"_line={line}; {checked}\n")
        line += command.count("\n") + 1
    return "".join(parts) + "true"


def _commands(script: str) -> Iterator[str]:
    """The shell itself says at which line ends a command is complete."""
    lines: list[str] = []
    for line in script.split("\n"):
        lines.append(line)
        command = "\n".join(lines)
        parse = subprocess.run(
            [BASH, "-n"], input=os.fsencode(command), capture_output=True, check=False, env={}
        )
        if not (parse.stderr or line.endswith("\\")):
            yield command
            lines = []
    if lines:
        yield "\n".join(lines)


def main() -> None:
    script = strict(sys.argv[2])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a pipeline would inherit that.
    os.execv(BASH, [BASH, "-c", script, "job_setup"])
