"""Lists and reads what a job has left. The job controls these folders, so no link in them is followed."""

from __future__ import annotations

import os
import posixpath
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

from ..contract import bundles, holdings
from ..contract.errors import WiretrainError
from ..contract.files import file_digest, open_beneath
from ..contract.snapshots import SINGLE_FILE, Snapshot, newest_file
from ..contract.state import NODE_DATA, DataDir
from ..contract.transfers import Artifact, Artifacts, Entry, Listing, Manifest, decode_name, encode_name

# Files that grow at their end can be copied while they do.
APPENDED_SUFFIXES = (".csv", ".jsonl", ".log", ".txt")
# Linux opens no path above 4,096 bytes, and the controller puts its own folders in front.
LONGEST_PATH_BYTES, DEEPEST_FOLDER = 3000, 200


def listing(data: DataDir, job: str) -> Listing:
    """All logs and output, what the job has written in its working folder, and its newest checkpoint."""
    sent = (data.synced(job).salvage() or Manifest(files={}))["files"]
    folder, snapshot = _checkpoint(data, job)
    saved = snapshot["files"]
    copies = {
        posixpath.normpath(folder if name.startswith(SINGLE_FILE) else f"{folder}/{name}"): entry["stamp"]
        for name, entry in saved.items()
    }
    found = {}
    for area, root in _areas(data, job).items():
        for name, info in _walk(root):
            if area == "src" and ("__pycache__" in name or _was_sent(root, name, info, sent.get(name))):
                continue
            stamp = [info.st_size, info.st_mtime_ns]
            artifact = Artifact(digest=None, link=None, mode=info.st_mode & 0o777, stamp=stamp)
            if stat.S_ISREG(info.st_mode):
                artifact["inode"] = info.st_ino
            elif stat.S_ISDIR(info.st_mode):
                artifact["too_deep"] = True
            if copies.get(f"{NODE_DATA.root}/{area}/{name}") == stamp:
                artifact["in_checkpoint"] = True
            found[encode_name(f"{area}/{name}")] = artifact
    checkpoint = {encode_name(f"checkpoint/{name.removeprefix(SINGLE_FILE)}"): saved[name] for name in saved}
    return Listing(
        files=found,
        checkpoint=cast(Artifacts, checkpoint),
        snapshot=snapshot["id"] or None,
        job=data.last(job).salvage(),
    )


def pack(
    data: DataDir, job: str, files: Artifacts, pieces: Iterable[bundles.Piece], target: BinaryIO
) -> list[str]:
    """Write the pieces as a bundle. Leave out, and return, the files that have changed since the listing."""
    stale, areas = [], _areas(data, job)
    for piece in pieces:
        start, listed = target.tell(), files[piece.name]
        area, *parts = decode_name(piece.name).split("/")
        digest = listed["digest"]
        with suppress(FileNotFoundError, WiretrainError):  # It has gone, or shrunk.
            file = holdings.open_blob(data, job, digest) if digest else open_beneath(areas[area], *parts)
            with file:
                target.writelines(bundles.send(piece, file))
                if digest or _is_as_listed(piece.name, listed, os.fstat(file.fileno())):
                    continue
        target.truncate(start)
        target.seek(start)
        stale.append(piece.name)
    return stale


def _is_as_listed(name: str, listed: Artifact, now: os.stat_result) -> bool:
    is_unchanged = now.st_mtime_ns == listed["stamp"][1] or name.endswith(APPENDED_SUFFIXES)
    return is_unchanged and now.st_ino == listed["inode"]


def _areas(data: DataDir, job: str) -> dict[str, Path]:
    return {"logs": data.logs(job), "output": data.output(job), "src": data.src(job)}


def _checkpoint(data: DataDir, job: str) -> tuple[str, Snapshot]:
    state = holdings.snapshot_state(data, job)
    if state and state["snapshots"] and newest_file(state["snapshots"][0]):
        return state["folder"], state["snapshots"][0]
    return "", Snapshot(id=[], files={})


def _walk(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    """All but folders. A folder is yielded only where it is too deep to be entered."""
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


def _was_sent(root: Path, name: str, info: os.stat_result, entry: Entry | None) -> bool:
    if entry is None:
        return False
    return not stat.S_ISREG(info.st_mode) or file_digest(root / name) == entry["digest"]
