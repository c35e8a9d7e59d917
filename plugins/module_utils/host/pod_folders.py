"""Gives a pod the paths that a container gets by mounts, which a pod may not make."""

from __future__ import annotations

import fcntl
import os
import tempfile
from pathlib import Path

from ..contract import pods
from ..contract.errors import WiretrainError
from ..contract.state import NODE_DATA, NODE_STATE, DataDir, StateDir


def are_ours(state: StateDir) -> bool:
    return NODE_STATE.root.is_symlink() and NODE_STATE.root.readlink() == state.root


def lead_to(state: StateDir, data: DataDir) -> bool:
    return are_ours(state) and NODE_DATA.root.resolve() == data.root.resolve()


def are_taken(state: StateDir) -> bool:
    return not are_ours(state) and any(map(os.path.lexists, (NODE_STATE.root, NODE_DATA.root)))


def other_holder(data: DataDir, hostname: str) -> str | None:
    """A provider's volume may be mounted on several pods. Ask only while this pod's node does not use it."""
    if not data.holder.exists():
        return None
    with data.holder.open("r+") as holder:
        name = holder.read()
        try:
            fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return f"a running pod named {name}"
    return name if name != hostname else None


def claim(data: DataDir, hostname: str) -> None:
    """A volume may also be a network disk that keeps no owners."""
    place = data.root.parents[1]
    if other := other_holder(data, hostname):
        raise WiretrainError(
            f"node_data_dir {place} holds the data of {other}. Give each pod a folder of its own. If that "
            f"one is gone, and this one takes its place, delete {data.holder}."
        )
    try:
        with tempfile.TemporaryDirectory(dir=data.root) as scratch:
            (probe := Path(scratch, "probe")).touch()
            os.link(probe, probe.with_name("link"))
            os.chown(probe, pods.WORKERS_ID, pods.WORKERS_ID)
            is_fit = probe.stat().st_uid == pods.WORKERS_ID
    except PermissionError:
        is_fit = False
    if not is_fit:
        raise WiretrainError(
            f"node_data_dir {place} keeps no owners or no hard links, so the workers could not use it. "
            "Choose a local disk, or leave it unset."
        )
    data.holder.write_text(hostname)


def attach(state: StateDir, data: DataDir) -> None:
    """The usual data folder is moved, and not linked, so that getcwd() says /job/src there too."""
    detach(state)
    NODE_STATE.root.symlink_to(state.root)
    if data.root.parent == state.root and data.root.stat().st_dev == Path("/").stat().st_dev:
        data.root.rename(NODE_DATA.root)
        data.root.symlink_to(NODE_DATA.root)
    else:
        data.root.parent.chmod(0o711)
        NODE_DATA.root.symlink_to(data.root)


def detach(state: StateDir) -> None:
    """Each step can be repeated after a crash, as the link that marks the paths as ours goes last."""
    if not are_ours(state):
        return
    usual = DataDir.of(state.root.name, None).root
    if NODE_DATA.root.is_symlink():
        NODE_DATA.root.unlink()
    elif NODE_DATA.root.exists():
        if usual.is_symlink():
            usual.unlink()
        NODE_DATA.root.rename(usual)
    NODE_STATE.root.unlink()
