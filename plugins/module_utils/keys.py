"""A host's WireGuard keys. Only their public halves leave this file."""

from __future__ import annotations

import shutil
from pathlib import Path

from .commands import CommandError, run
from .state import WiretrainError, write_atomically


def create(path: Path) -> None:
    write_atomically(path, run("wg", "genkey").encode())


def public_key(path: Path) -> str | None:
    try:
        private = path.read_text(errors="replace")
    except FileNotFoundError:
        return None
    if shutil.which("wg") is None:
        return None  # The host role brings wg back, and the mesh module then reports the key.
    try:
        return run("wg", "pubkey", stdin=private).strip()
    except CommandError:
        raise WiretrainError(
            f"{path} is not a WireGuard key. Restore it, or delete it to have a new one made."
        ) from None
