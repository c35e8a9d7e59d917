"""Digests, writes that survive a crash or a power cut, and reads in folders that a job controls."""

import ctypes
import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Callable

BLOCK_BYTES = 1 << 20
PARTIAL = ".wiretrain-partial"  # What a file is called, or lies in, until all of it has arrived.
FEW_FILES = 64  # Beyond so many, one sync of the whole disk is quicker than one for each.
# Linux opens no path above 4,096 bytes, and the controller puts its own folders in front.
LONGEST_PATH_BYTES, DEEPEST_FOLDER = 3000, 200


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def write_atomically(path: Path, content: bytes, *, mode: int = 0o600) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as stream:
            os.fchmod(descriptor, mode)
            stream.write(content)
            stream.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """A file's new name is on disk only once its folder has been synced."""
    _sync(folder, os.fsync)


def sync_disk(folder: Path) -> None:
    _sync(folder, _sync_disk)


def make_durable(paths: Collection[Path]) -> None:
    """Sync these files and their folders. All must lie on one file system."""
    if len(paths) > FEW_FILES:
        sync_disk(next(iter(paths)).parent)
        return
    for path in (*paths, *{path.parent for path in paths}):
        with suppress(FileNotFoundError):  # It has been deleted meanwhile.
            if not path.is_symlink():
                _sync(path, os.fsync)


def open_beneath(root: Path, *parts: str) -> BinaryIO:
    """Open a regular file without following any link below `root`, or raise FileNotFoundError."""
    descriptor = os.open(root, os.O_RDONLY)
    for part in parts:
        parent = descriptor
        try:
            if part == ".." or "/" in part:
                raise FileNotFoundError(part)
            descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        except OSError as error:  # It is gone, or has become a link.
            raise FileNotFoundError(root.joinpath(*parts)) from error
        finally:
            os.close(parent)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise FileNotFoundError(root.joinpath(*parts))
    return open(descriptor, "rb")


def walk(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    """All but folders, with no link followed. A folder is yielded only where it is too deep to be entered."""
    if not root.is_dir():
        return
    for folder, folders, files, descriptor in os.fwalk(root):
        prefix = f"{folder}/"[len(str(root)) + 1 :]
        is_deepest = len(os.fsencode(prefix)) > LONGEST_PATH_BYTES or prefix.count("/") > DEEPEST_FOLDER
        for name in sorted(folders + files):
            with suppress(FileNotFoundError):
                info = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
                if is_deepest or not stat.S_ISDIR(info.st_mode):
                    yield prefix + name, info
        if is_deepest:
            folders.clear()


def remove_tree(path: Path) -> None:
    """Whatever is there, if anything. No link is followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path, how: Callable[[int], None]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        how(descriptor)
    finally:
        os.close(descriptor)


def _sync_disk(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
