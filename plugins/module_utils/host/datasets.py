"""A trainer's side of a push: rsync's daemon in the node, and its copy from another node."""

from __future__ import annotations

import os
import shutil
import subprocess
import time
from pathlib import Path

from ..commands import CommandError, run, succeeds
from ..contract import datasets
from ..contract.datasets import Dataset, Room, Transfer
from ..contract.errors import WiretrainError
from ..contract.files import PARTIAL, write_atomically
from ..contract.state import NODE_DATA, NODE_STATE, StateDir
from . import container, launches, port_forwards, proxies
from .image import SLOW_SECONDS

POLL_SECONDS = 3
# rsync is installed into the running container, as a new image layer would mean replacing it.
INSTALL = """
if command -v apt-get; then
    apt-get update -qq; DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends rsync
else
    dnf install -y -q rsync
fi
"""
CONFIG = """\
uid = {uid}
gid = {gid}
path = {path}
use chroot = yes
munge symlinks = no
reverse lookup = no
log file = /dev/null
[{readable}]
[{writable}]
read only = no
hosts allow = 127.0.0.1
"""
# The image's PATH may have folders in which a job can write, so root does not use it.
AS_ROOT = ("docker", "exec", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin")


def prepare(state: StateDir, name: str) -> Room:
    node, data, user = state.root.name, launches.data_dir(state), state.node.require()["user"]
    _install_rsync(node)
    uid, gid = map(int, user.split(":"))
    data.datasets.mkdir(exist_ok=True)
    if data.datasets.stat().st_uid != uid:
        run("chown", "--recursive", "--no-dereference", user, str(data.datasets), timeout=SLOW_SECONDS)
    modules = {"readable": datasets.READABLE, "writable": datasets.WRITABLE}
    config = CONFIG.format(uid=uid, gid=gid, path=NODE_DATA.datasets, **modules)
    write_atomically(state.control / "rsyncd.conf", config.encode())
    if not port_forwards.is_answered(node, datasets.PORT):
        run(*AS_ROOT, node, "rsync", "--daemon", f"--config={NODE_STATE.control}/rsyncd.conf")
    held = sum(
        os.lstat(os.path.join(folder, file)).st_size
        for folder, _, files in os.walk(data.datasets / name)
        for file in files
    )
    return Room(
        held_bytes=held,
        free_bytes=shutil.disk_usage(data.root).free,
        port_forward=port_forwards.ensure(state, datasets.PORT),
    )


def mark(state: StateDir, dataset: Dataset, *, is_whole: bool) -> None:
    """Record whether this copy is complete, so that a launch can warn of one that is not."""
    data, name = launches.data_dir(state), dataset["name"]
    if is_whole:
        # rsync would keep the part that it has of a file which has since left the dataset.
        tidy = ["find", f"{NODE_DATA.datasets}/{name}", "-depth", "-path", f"*/{PARTIAL}*", "-delete"]
        run(*_as_worker(state), *tidy, timeout=SLOW_SECONDS)
        run("sync", "--file-system", str(data.datasets), timeout=SLOW_SECONDS)
    data.pushed.mkdir(exist_ok=True)
    write_atomically(data.pushed / name, dataset["version"].encode() if is_whole else b"")


def start_copy(state: StateDir, dataset: Dataset, *, source: str, checksum: bool) -> None:
    """Start rsync in the background. Its lock makes it wait for one that an interrupted run has left."""
    name = dataset["name"]
    log, status = _files(state, name)
    rsync = ["rsync", *datasets.options(dataset, checksum=checksum), "--contimeout=60"]
    rsync += [f"rsync://{source}/{datasets.READABLE}/{name}/", f"{NODE_DATA.datasets}/{name}/"]
    command = ["flock", str(log.with_suffix(".lock")), *_as_worker(state), *rsync]
    for path in (log, status):  # An earlier rsync may still be writing to these.
        path.unlink(missing_ok=True)
    with log.open("wb") as output, status.open("wb") as ending:
        noting = ["sh", "-c", '"$@" >&2; echo $?', "sh", *command]
        subprocess.Popen(
            noting, stdin=subprocess.DEVNULL, stdout=ending, stderr=output, start_new_session=True
        )


def follow_copy(state: StateDir, dataset: Dataset) -> Transfer:
    log, status = _files(state, dataset["name"])
    deadline = time.monotonic() + POLL_SECONDS
    while not (has_ended := status.read_text()) and time.monotonic() < deadline:
        time.sleep(0.05)
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - datasets.OUTPUT_BYTES))
        output = stream.read().decode(errors="replace")
    if not has_ended:
        return {**datasets.transfer_in(output), "sent_files": None}
    if int(status.read_text()):
        raise WiretrainError(datasets.failure_in(output))
    mark(state, dataset, is_whole=True)
    return datasets.transfer_in(output)


def _install_rsync(node: str) -> None:
    if succeeds(*AS_ROOT, node, "rsync", "--version"):
        return
    proxy = proxies.for_downloads()
    command = [*AS_ROOT, *(f"--env={name}" for name in proxy), node, "sh", "-c", INSTALL]
    try:
        run(*command, timeout=900, env={**os.environ, **proxy})
    except CommandError as error:
        raise WiretrainError(
            f"cannot install rsync in its node: {error}\nAdd rsync to node_packages."
        ) from error


def _as_worker(state: StateDir) -> list[str]:
    return ["docker", "exec", state.root.name, *container.as_worker(state, state.node.require()["user"])]


def _files(state: StateDir, name: str) -> tuple[Path, Path]:
    return state.control / f"push-{name}.log", state.control / f"push-{name}.status"
