"""Running programs on this machine."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from .errors import LabError

SCRIPTS = Path(__file__).parent / "scripts"
REPORTED_LINES = 30


def run(
    command: Sequence[str | Path],
    *,
    check: bool = True,
    input: str | bytes | None = None,
    timeout: float | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run a command and capture its output. A failure is a LabError that quotes the output's end."""
    argv = [str(word) for word in command]
    stdin = input.encode() if isinstance(input, str) else input or b""
    try:
        raw = subprocess.run(argv, input=stdin, capture_output=True, timeout=timeout, check=False)
    except subprocess.TimeoutExpired:
        raise LabError(f"`{shlex.join(argv)}` did not finish within {timeout:g} s.") from None
    stdout, stderr = raw.stdout.decode(errors="replace"), raw.stderr.decode(errors="replace")
    if check and raw.returncode:
        ending = "\n".join((stdout + stderr).splitlines()[-REPORTED_LINES:])
        raise LabError(f"`{shlex.join(argv)}` failed with status {raw.returncode}:\n{ending}")
    return subprocess.CompletedProcess(argv, raw.returncode, stdout, stderr)


def as_root(purpose: str) -> list[str]:
    """The words that make a command run as root. `purpose` completes "The lab needs root to ..."."""
    if os.geteuid() == 0:
        return []
    if not shutil.which("sudo") or run(["sudo", "true"], check=False).returncode:
        raise LabError(f"The lab needs root to {purpose}. Run it as root, or as a user who may use sudo.")
    return ["sudo"]
