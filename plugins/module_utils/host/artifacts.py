"""Lists and reads what a job has left. The job controls these folders, so no link in them is followed."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from ..contract.files import file_digest
from ..contract.state import DataDir
from ..contract.transfers import Artifact, Manifest, Piece, SourceFile, decode_name, encode_name

# Files that grow at their end can be copied while they do.
APPENDED_SUFFIXES = (".csv", ".jsonl", ".log", ".txt")


def list_artifacts(data: DataDir, job: str) -> list[Artifact]:
    """All logs and output, and what the job has written in its working folder."""
    synced = data.synced(job).read() or Manifest(files={})
    found = []
    for area, root in _areas(data, job).items():
        for name, info in _walk(root):
            if area == "src" and (
                "__pycache__" in name or _was_sent(root / name, info, synced["files"].get(name))
            ):
                continue
            found.append(
                Artifact(
                    name=encode_name(f"{area}/{name}"),
                    regular=stat.S_ISREG(info.st_mode),
                    size=info.st_size,
                    mode=info.st_mode & 0o777,
                    mtime_ns=info.st_mtime_ns,
                    inode=info.st_ino,
                )
            )
    return found


def pack(data: DataDir, job: str, pieces: list[Piece], target: BinaryIO) -> list[bool]:
    """Write the pieces one after the other. Say of each whether its file is still the one listed."""
    packed = []
    for piece in pieces:
        start = target.tell()
        try:
            intact = _copy(_areas(data, job), piece, target)
        except (FileNotFoundError, _Replaced):
            intact = False
        if not intact:
            target.truncate(start)
            target.seek(start)
        packed.append(intact)
    return packed


class _Replaced(Exception):
    pass


def _areas(data: DataDir, job: str) -> dict[str, Path]:
    return {"logs": data.logs(job), "output": data.output(job), "src": data.src(job)}


def _walk(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    if not root.is_dir():
        return
    for folder, folders, files, descriptor in os.fwalk(root):
        for name in sorted(folders + files):
            try:
                info = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
            except FileNotFoundError:
                continue
            if not stat.S_ISDIR(info.st_mode):
                yield str(Path(folder, name).relative_to(root)), info


def _was_sent(path: Path, info: os.stat_result, entry: SourceFile | None) -> bool:
    if entry is None:
        return False
    return not stat.S_ISREG(info.st_mode) or file_digest(path) == entry["digest"]


def _copy(areas: dict[str, Path], piece: Piece, target: BinaryIO) -> bool:
    artifact = piece["artifact"]
    area, *parts = PurePosixPath(decode_name(artifact["name"])).parts
    with open(_open_beneath(areas[area], parts), "rb") as source:
        source.seek(piece["offset"])
        left = piece["length"]
        while block := source.read(min(left, 1 << 20)):
            left -= target.write(block)
        info = os.fstat(source.fileno())
    unchanged = info.st_mtime_ns == artifact["mtime_ns"] or artifact["name"].endswith(APPENDED_SUFFIXES)
    return left == 0 and unchanged and info.st_ino == artifact["inode"]


def _open_beneath(root: Path, parts: list[str]) -> int:
    descriptor = os.open(root, os.O_RDONLY)
    for part in parts:
        parent = descriptor
        try:
            if part == "..":
                raise _Replaced
            descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        except OSError as error:  # It is gone, or has become a link.
            raise _Replaced from error
        finally:
            os.close(parent)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise _Replaced
    return descriptor
