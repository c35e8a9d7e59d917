"""Stores a host's copy of the member table, and the wg0.conf that follows from it."""

from __future__ import annotations

from pathlib import Path

from ..contract.errors import WiretrainError
from ..contract.files import write_atomically
from ..contract.mesh import MEMBERSHIP, Membership, is_pod, own_member
from ..contract.state import StateDir
from . import peer_logins, supervisor_client, wgconf


def store(
    state: StateDir, membership: Membership, *, revision: int | None, check_mode: bool
) -> list[dict[str, str]]:
    """Return Ansible's diff of the files that change. `revision` is the one that the survey read."""
    stored = state.members.salvage()
    if stored and stored != membership and stored["table"]["revision"] != revision:
        raise WiretrainError("another run changed the member table while this one was planning. Run again.")
    if is_pod(own_member(membership)) and not check_mode:  # Before the supervisor says that it takes a key.
        peer_logins.admit(state, membership)
    diff = []
    # wg0.conf first, because a supervisor of release 0.3.0 ignores a member whose key that file lacks.
    for path, text in (
        (state.config, wgconf.render(membership)),
        (state.members.path, MEMBERSHIP.encode(membership).decode()),
    ):
        if (before := _text(path)) != text:
            diff.append(
                {"before_header": str(path), "after_header": str(path), "before": before, "after": text}
            )
            if not check_mode:
                write_atomically(path, text.encode())
    if diff and not check_mode:
        supervisor_client.status(state, reconcile=True)
    return diff


def config_is_intact(state: StateDir, membership: Membership) -> bool:
    if is_pod(own_member(membership)) and not peer_logins.are_intact(state, membership):
        return False
    return _text(state.config) == wgconf.render(membership)


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""
