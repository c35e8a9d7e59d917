"""Running commands such as docker, wg and ip, for the modules and the supervisor alike."""

from __future__ import annotations

import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from .contract.errors import WiretrainError
from .contract.mesh import KeyKind

ERROR_LINES = 25


class CommandError(WiretrainError):
    pass


def run(*argv: str, stdin: str = "", timeout: float = 60, env: Mapping[str, str] | None = None) -> str:
    """Return the command's standard output, or raise with the end of all that it printed."""
    name = shlex.join(argv[:3])
    try:
        done = subprocess.run(
            argv,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            env=env,
            check=False,
        )
    except OSError as error:
        raise CommandError(f"cannot run {argv[0]}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise CommandError(f"`{name}` did not finish in {timeout:.0f} s") from error
    if done.returncode:
        said = "\n".join((done.stdout + done.stderr).strip().splitlines()[-ERROR_LINES:])
        raise CommandError(f"`{name}` failed: {said}")
    return done.stdout


def succeeds(*argv: str, env: Mapping[str, str] | None = None) -> bool:
    try:
        run(*argv, env=env)
    except CommandError:
        return False
    return True


def public_key(kind: KeyKind, path: Path, *, env: Mapping[str, str] | None = None) -> str:
    if kind == "ssh":
        return " ".join(run("ssh-keygen", "-y", "-f", str(path), env=env).split()[:2])
    return run("wg", "pubkey", stdin=path.read_text(errors="replace"), env=env).strip()
