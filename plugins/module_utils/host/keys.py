"""A host's WireGuard keys. Only their public halves leave this file."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path

from ..commands import CommandError, run
from ..contract.errors import WiretrainError
from ..contract.files import write_atomically
from ..contract.mesh import Keys
from ..contract.state import StateDir
from . import machine


def ensure(state: StateDir, *, rotate: bool, check_mode: bool) -> tuple[Keys, bool]:
    """Create the keys that are missing, and say whether any was. In check mode those are placeholders."""
    missing = [path for path in ([state.key, state.next_key] if rotate else [state.key]) if not path.exists()]
    if not check_mode:
        state.mesh.mkdir(mode=0o700, exist_ok=True)
        for path in missing:
            write_atomically(path, run("wg", "genkey").encode())
    placeholders = {path: f"(a new {path.stem} key {machine.identity()[:12]})" for path in missing}
    return _read(state, placeholders), bool(missing)


def read(state: StateDir) -> Keys:
    return _read(state, {})


def _read(state: StateDir, placeholders: Mapping[Path, str]) -> Keys:
    # The next key first: a supervisor may rename it to the current one between the two reads.
    next_key, key = (_public_key(path) or placeholders.get(path) for path in (state.next_key, state.key))
    return Keys(public_key=key, next_public_key=None if next_key == key else next_key)


def _public_key(path: Path) -> str | None:
    try:
        private = path.read_text(errors="replace")
    except FileNotFoundError:
        return None
    if shutil.which("wg") is None:
        return None  # wg is missing. The host role installs it, and the key is read after that.
    try:
        return run("wg", "pubkey", stdin=private).strip()
    except CommandError:
        raise WiretrainError(
            f"{path} is not a WireGuard key. Restore it, or delete it to have a new one made."
        ) from None
