"""The controller's side of a push."""

from __future__ import annotations

import hashlib
import os
import shlex
import stat
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from ...module_utils.commands import CommandError, run
from ...module_utils.contract import datasets
from ...module_utils.contract.datasets import Dataset, Transfer
from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.published import PortForward
from ..planner import wording

# Joins its input and output to a Unix socket. sshd may forbid forwarding, and hosts need not have socat.
BRIDGE = """
import os, socket, sys, threading
node = socket.socket(socket.AF_UNIX)
node.connect(sys.argv[1])
def inward():
    while block := os.read(0, 1 << 20):
        node.sendall(block)
    node.shutdown(socket.SHUT_WR)
threading.Thread(target=inward, daemon=True).start()
while block := node.recv(1 << 20):
    sys.stdout.buffer.write(block)
    sys.stdout.flush()
"""


def measure(folder: Path, name: str, *, quick: bool) -> Dataset:
    named = f"{wording.either(playbook='push_src', command='The folder')} {folder}"
    if not folder.is_dir():
        raise WiretrainError(f"{named} is not a folder.")
    _check_rsync()
    try:
        # Inside a folder that an outward link leads to, rsync would misjudge which links lead out again.
        follows_links = any(path.is_symlink() and stat.S_ISDIR(info.st_mode) for path, info in _walk(folder))
        size, files, version = 0, 0, hashlib.sha256()
        for path, info in _walk(folder, follows_links=follows_links):
            if stat.S_ISREG(info.st_mode):
                size, files = size + info.st_size, files + 1
                version.update(os.fsencode(f"{path.relative_to(folder)} {info.st_size} {info.st_mtime_ns}\0"))
    except OSError as error:
        raise WiretrainError(f"{named} cannot be read in full: {error}") from error
    if not files:  # As with a disk that is not mounted.
        raise WiretrainError(f"{named} has no files, and would empty the hosts' copies.")
    return Dataset(
        name=name,
        folder=str(folder),
        size=size,
        files=files,
        version=version.hexdigest(),
        follows_links=follows_links,
        quick=quick,
    )


def _walk(root: Path, *, follows_links: bool = False) -> Iterator[tuple[Path, os.stat_result]]:
    """A link that leaves the folder, as in Hugging Face's cache, stands for what it leads to."""
    folders = [root]
    while folders:
        folder = folders.pop()
        for path in (folder / name for name in sorted(os.listdir(folder))):
            info = path.lstat()
            if stat.S_ISLNK(info.st_mode):
                target = os.readlink(path)
                leaves = os.path.normpath(folder.relative_to(root) / target).split("/")[0] in ("", "..")
                info = path.stat() if leaves or follows_links else info
            yield path, info
            folders += [path] * stat.S_ISDIR(info.st_mode)


def send(
    dataset: Dataset,
    port_forward: PortForward,
    ssh: list[str] | None,
    *,
    checksum: bool,
    show: Callable[[str], None],
) -> Transfer:
    """Without `ssh`, the host is this machine."""
    bridge = [port_forward["python"], "-c", BRIDGE, port_forward["path"]]
    connect = shlex.join([*ssh, shlex.join(bridge)] if ssh else bridge).replace("%", "%%")
    target = f"rsync://node/{datasets.WRITABLE}/{dataset['name']}/"
    links = "--copy-links" if dataset["follows_links"] else "--copy-unsafe-links"
    command = ["rsync", *datasets.options(dataset, checksum=checksum), links, "--chmod=Du+rwx,Fu+rw"]
    command += [f"{dataset['folder']}/", target]
    env, output = {**os.environ, "RSYNC_CONNECT_PROG": connect}, b""
    with subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
    ) as process:
        assert process.stdout
        try:
            while block := process.stdout.read(datasets.OUTPUT_BYTES):
                output = output[-datasets.OUTPUT_BYTES :] + block
                show(datasets.transfer_in(output.decode(errors="replace"))["progress"])
        except BaseException:
            process.terminate()
            raise
    if process.returncode:
        raise WiretrainError(datasets.failure_in(output.decode(errors="replace")))
    return datasets.transfer_in(output.decode(errors="replace"))


def _check_rsync() -> None:
    try:
        run("rsync", *datasets.OPTIONS, "--version")
    except CommandError as error:
        raise WiretrainError("A push needs rsync 3.1.3 or later on this machine. Install it.") from error
