"""A host's keys. Only their public halves leave this file."""

from __future__ import annotations

import base64
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

from .. import commands
from ..commands import CommandError, run
from ..contract.errors import WiretrainError
from ..contract.files import write_atomically
from ..contract.mesh import KeyKind, Keys
from ..contract.state import StateDir
from . import machine

PROGRAMS = {"wireguard": "wg", "ssh": "ssh-keygen"}
NAMES = {"wireguard": "a WireGuard key", "ssh": "an SSH key"}


def ensure(
    state: StateDir, kinds: Collection[KeyKind], *, rotate: bool, check_mode: bool
) -> tuple[Keys, bool]:
    """Create the keys that are missing, and say whether any was. In check mode those are placeholders."""
    held = [kind for kind, files in state.key_files.items() if files.current.exists()]
    wanted: list[KeyKind] = [*held, *kinds] or ["wireguard"]
    missing = {
        path: kind for kind in wanted for path in state.key_files[kind][: 1 + rotate] if not path.exists()
    }
    if not check_mode:
        state.mesh.mkdir(mode=0o700, exist_ok=True)
        for path, kind in missing.items():
            write_atomically(path, _generate(kind, state.mesh))
    placeholders = {path: f"(a new {path.stem} key {machine.identity()[:12]})" for path in missing}
    return _read(state, placeholders), bool(missing)


def read(state: StateDir) -> Keys:
    return _read(state, {})


def _generate(kind: KeyKind, folder: Path) -> bytes:
    if kind == "wireguard":
        return run("wg", "genkey").encode()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", f"{scratch}/key")
        return Path(scratch, "key").read_bytes()


def _read(state: StateDir, placeholders: Mapping[Path, str]) -> Keys:
    def halves(kind: KeyKind) -> tuple[str | None, str | None]:
        # The next key first: a supervisor may rename it to the current one between the two reads.
        upcoming, current = (
            _public_key(kind, path) or placeholders.get(path) for path in reversed(state.key_files[kind])
        )
        return current, None if upcoming == current else upcoming

    names, ssh = halves("wireguard"), halves("ssh")
    if not (names[0] or state.key.exists()):  # A pod.
        names = _bare(ssh[0]), _bare(ssh[1])
    return Keys(public_key=names[0], next_public_key=names[1], ssh_keys=list(filter(None, ssh)))


def _bare(ssh_key: str | None) -> str | None:
    """Its 32 bytes, spelt as WireGuard spells a key."""
    if not (ssh_key and ssh_key.startswith("ssh-")):
        return ssh_key
    return base64.b64encode(base64.b64decode(ssh_key.split()[1])[-32:]).decode()


def _public_key(kind: KeyKind, path: Path) -> str | None:
    if not path.exists() or shutil.which(PROGRAMS[kind]) is None:
        return None  # The host role installs a missing wg, and the key is read after that.
    try:
        return commands.public_key(kind, path)
    except (CommandError, FileNotFoundError):
        if not path.exists():
            return None
        raise WiretrainError(
            f"{path} is not {NAMES[kind]}. Restore it, or delete it to have a new one made."
        ) from None
