"""Lists and reads what a job has left. The job controls these folders, so no link in them is followed."""

from __future__ import annotations

import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, BinaryIO

from ..contract import holdings
from ..contract.files import file_digest, open_beneath
from ..contract.snapshots import (
    SINGLE_FILE,
    File,
    Snapshot,
    newest_file,
)
from ..contract.state import NODE_DATA, DataDir
from ..contract.transfers import Artifact, Listing, Manifest, Piece, SourceFile, decode_name, encode_name

# Files that grow at their end can be copied while they do.
APPENDED_SUFFIXES = (".csv", ".jsonl", ".log", ".txt")
# Linux opens no path above 4,096 bytes, and the controller puts its own folders in front.
LONGEST_PATH_BYTES, DEEPEST_FOLDER = 3000, 200


def listing(data: DataDir, job: str) -> Listing:
    """All logs and output, what the job has written in its working folder, and its newest checkpoint."""
    sent = (data.synced(job).salvage() or Manifest(files={}))["files"]
    folder, snapshot = _checkpoint(data, job)
    saved = snapshot["files"]
    copies = {posixpath.normpath(f"{folder}/{_within(name)}"): each["stamp"] for name, each in saved.items()}
    found = []
    for area, root in _areas(data, job).items():
        for name, info in _walk(root):
            if area == "src" and ("__pycache__" in name or _was_sent(root, name, info, sent.get(name))):
                continue
            artifact = Artifact(
                name=encode_name(f"{area}/{name}"),
                regular=stat.S_ISREG(info.st_mode),
                size=info.st_size,
                mode=info.st_mode & 0o777,
                mtime_ns=info.st_mtime_ns,
                inode=info.st_ino,
            )
            if copies.get(f"{NODE_DATA.root}/{area}/{name}") == [info.st_size, info.st_mtime_ns]:
                artifact["in_checkpoint"] = True
            if stat.S_ISDIR(info.st_mode):
                artifact["too_deep"] = True
            found.append(artifact)
    found += [_saved_artifact(name, entry) for name, entry in saved.items()]
    return Listing(files=found, job=data.last(job).salvage(), snapshot=snapshot["id"] or None)


def pack(data: DataDir, job: str, pieces: list[Piece], target: BinaryIO) -> list[bool]:
    """Write the pieces one after the other. Say of each whether its file is still the one listed."""
    packed, areas = [], _areas(data, job)
    for piece in pieces:
        start = target.tell()
        try:
            intact = _copy(_open(data, job, areas, piece["artifact"]), piece, target)
        except FileNotFoundError:
            intact = False
        if not intact:
            target.truncate(start)
            target.seek(start)
        packed.append(intact)
    return packed


def _areas(data: DataDir, job: str) -> dict[str, Path]:
    return {"logs": data.logs(job), "output": data.output(job), "src": data.src(job)}


def _checkpoint(data: DataDir, job: str) -> tuple[str, Snapshot]:
    state = holdings.snapshot_state(data, job)
    if state and state["snapshots"] and newest_file(state["snapshots"][0]):
        return state["folder"], state["snapshots"][0]
    return "", Snapshot(id=[], files={})


def _within(name: str) -> str:
    return "" if name.startswith(SINGLE_FILE) else name


def _saved_artifact(name: str, entry: File) -> Artifact:
    size, mtime_ns = entry["stamp"]
    return Artifact(
        name=encode_name(f"checkpoint/{name.removeprefix(SINGLE_FILE)}"),
        regular=entry["digest"] is not None,
        size=size,
        mode=entry["mode"],
        mtime_ns=mtime_ns,
        inode=0,
        blob=entry["digest"] or "",
    )


def _walk(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    """It yields a folder only in place of what lies too deep in it."""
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


def _was_sent(root: Path, name: str, info: os.stat_result, entry: SourceFile | None) -> bool:
    if entry is None:
        return False
    return not stat.S_ISREG(info.st_mode) or file_digest(root / name) == entry["digest"]


def _open(data: DataDir, job: str, areas: dict[str, Path], artifact: Artifact) -> IO[bytes]:
    area, *parts = decode_name(artifact["name"]).split("/")
    return (
        holdings.open_blob(data, job, artifact["blob"])
        if "blob" in artifact
        else open_beneath(areas[area], *parts)
    )


def _copy(source: IO[bytes], piece: Piece, target: BinaryIO) -> bool:
    artifact = piece["artifact"]
    with source:
        source.seek(piece["offset"])
        left = piece["length"]
        while block := source.read(min(left, 1 << 20)):
            left -= target.write(block)
        info = os.fstat(source.fileno())
    unchanged = info.st_mtime_ns == artifact["mtime_ns"] or artifact["name"].endswith(APPENDED_SUFFIXES)
    return left == 0 and ("blob" in artifact or (unchanged and info.st_ino == artifact["inode"]))
