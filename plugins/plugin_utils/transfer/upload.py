"""The controller's side of a push."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import stat
import subprocess
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePath
from typing import TypedDict

from ...module_utils.commands import CommandError, run
from ...module_utils.contract import datasets
from ...module_utils.contract.datasets import UNFINISHED, Dataset, Staging, Transfer
from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.snapshots import Stamps
from ..planner import wording
from .privacy import Privacy

PLACEHOLDERS = (".gitkeep", ".keep", ".gitignore", ".DS_Store")
# Joins its input and output to a Unix socket. sshd may forbid forwarding, and hosts need not have socat.
BRIDGE = """
import os, socket, sys, threading
node = socket.socket(socket.AF_UNIX)
node.connect(sys.argv[1])
print("\\n" + sys.argv[2], flush=True)
def inward():
    while block := os.read(0, 1 << 20):
        node.sendall(block)
    node.shutdown(socket.SHUT_WR)
threading.Thread(target=inward, daemon=True).start()
while block := node.recv(1 << 20):
    sys.stdout.buffer.write(block)
    sys.stdout.flush()
"""
BEGIN = "wiretrain-stream"
SKIP_BANNER = f' | {{ while read -r line && [ "$line" != {BEGIN} ]; do :; done; exec cat; }}'


class Contents(TypedDict):
    """A folder as it was when its push began."""

    files: Stamps
    left_out: list[str]  # A folder's name ends with a slash.
    follows_links: bool
    version: str  # Digest of the names, sizes and times. No content can change while the ctime stays.


def scan(folder: Path, *, include: list[str], leave_out: Collection[Path]) -> Contents:
    named = f"{wording.either(playbook='push_src', command='The folder')} {folder}"
    if not folder.is_dir():
        raise WiretrainError(f"{named} is not a folder.")
    try:
        walk = _Walk(folder, Privacy(include), leave_out)
        # Inside a folder that an outward link leads to, rsync would misjudge which links lead out again.
        found = dict(walk.entries(follows_links=False))
        if walk.enters_link:
            found = dict(walk.entries(follows_links=True))
    except OSError as error:
        raise WiretrainError(f"{named} cannot be read in full: {error}") from error
    files: Stamps = {}
    version = hashlib.sha256()
    for name, info in found.items():
        is_folder = stat.S_ISDIR(info.st_mode)
        stamp = [info.st_mode, *([] if is_folder else [info.st_size, info.st_mtime_ns, info.st_ctime_ns])]
        version.update(os.fsencode(f"{name} {stamp}\0"))
        files |= {} if is_folder else {name: datasets.stamp_of(info)}
    if all(PurePath(name).name in PLACEHOLDERS for name in files):  # As with a disk that is not mounted.
        raise WiretrainError(f"{named} has no files, and would empty the hosts' copies.")
    return Contents(
        files=files, left_out=walk.left_out, follows_links=walk.enters_link, version=version.hexdigest()
    )


class _Walk:
    """A link that leaves the folder, as in Hugging Face's cache, stands for what it leads to."""

    def __init__(self, root: Path, privacy: Privacy, leave_out: Collection[Path]) -> None:
        self._root, self._privacy, self._leave_out = root.resolve(), privacy, leave_out
        self.left_out: list[str] = []
        self.enters_link = False

    def entries(self, *, follows_links: bool) -> Iterator[tuple[str, os.stat_result]]:
        self.left_out, folders = [], [("", self._root)]
        while folders:
            prefix, folder = folders.pop()
            for entry in sorted(os.listdir(folder)):
                name, path = prefix + entry, folder / entry
                info, passed = path.lstat(), [path]
                if stat.S_ISLNK(info.st_mode) and (follows_links or _leaves(prefix, os.readlink(path))):
                    info, path = os.stat(self._root / name), path.resolve()
                    passed += [each for each in (path, *path.parents) if not self._root.is_relative_to(each)]
                shown = name + "/" * stat.S_ISDIR(info.st_mode)
                if any(each in self._leave_out or self._privacy.withholds(each, shown) for each in passed):
                    self.left_out.append(shown)
                    continue
                yield name, info
                if stat.S_ISDIR(info.st_mode):
                    self.enters_link |= path != passed[0]
                    folders.append((shown, path))


def _leaves(prefix: str, target: str) -> bool:
    return os.path.normpath(os.path.join(prefix, target)).split("/")[0] in ("", "..")


def send(
    dataset: Dataset,
    contents: Contents,
    staging: Staging,
    ssh: list[str] | None,
    *,
    show: Callable[[str], None],
) -> Transfer:
    """Without `ssh`, the host is this machine."""
    bridge = [staging["port_forward"]["python"], "-c", BRIDGE, staging["port_forward"]["path"], BEGIN]
    connect = shlex.join([*ssh, shlex.join(bridge)] if ssh else bridge).replace("%", "%%") + SKIP_BANNER
    target = f"rsync://node/{datasets.WRITABLE}/{dataset['name']}/{dataset['version']}{UNFINISHED}/"
    links = "--copy-links" if contents["follows_links"] else "--copy-unsafe-links"
    command = ["rsync", *datasets.options(dataset, staging["bases"]), links, "--chmod=Du+rwx,Fu+rw"]
    command += ["--from0", "--exclude-from=-", f"{dataset['folder']}/", target]
    env, output = {**os.environ, "RSYNC_CONNECT_PROG": connect}, b""
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0
    ) as process:
        assert process.stdin
        assert process.stdout
        try:
            with process.stdin as rules:
                rules.writelines(map(_rule_for, contents["left_out"]))
            while block := process.stdout.read(datasets.OUTPUT_BYTES):
                output = output[-datasets.OUTPUT_BYTES :] + block
                show(datasets.transfer_in(output.decode(errors="replace"))["progress"])
        except BaseException:
            process.terminate()
            raise
    if process.returncode:
        raise WiretrainError(datasets.failure_in(output.decode(errors="replace")))
    return datasets.transfer_in(output.decode(errors="replace"))


def _rule_for(name: str) -> bytes:
    """rsync takes a backslash for an escape only in a rule that has a wildcard."""
    exact = re.sub(r"[*?[\\]", r"\\\g<0>", name) if re.search(r"[*?[]", name) else name
    return os.fsencode(f"/{exact.rstrip('/')}\0")


def check_rsync() -> None:
    try:
        run("rsync", *datasets.OPTIONS, "--version")
    except CommandError as error:
        raise WiretrainError("A push needs rsync 3.1.3 or later on this machine. Install it.") from error
