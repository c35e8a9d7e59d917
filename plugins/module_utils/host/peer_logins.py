"""The account on a pod to which its peers log in, and the keys that may."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

from ..contract import pods
from ..contract.files import remove_tree, write_atomically
from ..contract.mesh import Membership, peers_of
from ..contract.state import StateDir

ACCOUNTS, GROUPS = Path("/etc/passwd"), Path("/etc/group")
# sshd would keep the login of a peer that has vanished for hours. Here, $PPID is its process for this one.
WAIT = f"echo {pods.GREETING}; while read -t {pods.SILENT_SECONDS}; do :; done; kill $PPID"
OPTIONS = (
    "restrict",
    f"command=\"exec bash --norc -c '{WAIT}'\"",
    "port-forwarding",
    f'permitopen="[{pods.SUPERVISOR_SOCKET}]:*"',
    'permitlisten="NOWHERE:1"',  # No TCP port: sshd compares this with the host's name in lower case.
)


def authorized_keys(membership: Membership) -> str:
    keys = (key for peer in peers_of(membership).values() for key in peer.get("ssh_keys", []))
    return "".join(f"{','.join(OPTIONS)} {key}\n" for key in sorted(keys))


def are_intact(state: StateDir, membership: Membership) -> bool:
    path = _keys_file(state)
    is_whole = _has_account() and path.exists() and not _revoking(state).exists()
    return is_whole and path.read_text() == authorized_keys(membership)


def admit(state: StateDir, membership: Membership) -> None:
    path, text = _keys_file(state), authorized_keys(membership)
    for folder in (state.peers_home.parent, state.peers_home, path.parent):
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
    if not _has_account():  # sshd takes `*` for no password, and `!` for a locked account.
        with ACCOUNTS.open("a") as accounts:
            accounts.write(
                f"{pods.PEERS_ACCOUNT}:*:{pods.PEERS_ID}:{pods.PEERS_ID}::{state.peers_home}:/bin/sh\n"
            )
    before = path.read_text() if path.exists() else ""
    if not set(before.splitlines()) <= set(text.splitlines()):
        _revoking(state).touch()
    write_atomically(path, text.encode(), mode=0o644)
    if _revoking(state).exists():
        end_processes_of(pods.PEERS_ID)  # sshd does not tell which login has which key. The others return.
        _revoking(state).unlink()


def remove(state: StateDir) -> None:
    """Also the names that the supervisor has given to the workers' ids."""
    if state.peers_home.exists():
        remove_tree(state.peers_home)
        end_processes_of(pods.PEERS_ID)
        for path in (ACCOUNTS, GROUPS):
            kept = re.sub(rb"(?m)^wiretrain(\d+|-peers):.*\n", b"", path.read_bytes())
            write_atomically(path, kept, mode=0o644)


def end_processes_of(uid: int) -> None:
    subprocess.run(["/bin/sh", "-c", "kill -KILL -1"], user=uid, cwd="/", capture_output=True, check=False)


def _has_account() -> bool:
    return f"\n{pods.PEERS_ACCOUNT}:".encode() in ACCOUNTS.read_bytes()


def _keys_file(state: StateDir) -> Path:
    return state.peers_home / ".ssh" / "authorized_keys"


def _revoking(state: StateDir) -> Path:
    """Exists while a key that may no longer log in may still be logged in."""
    return state.peers_home / "revoking"
