"""Lists and reads what a job has left. The job controls these folders, so no link in them is followed."""

from __future__ import annotations

import os
import posixpath
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO, cast

from ..contract import bundles, holdings
from ..contract.errors import WiretrainError
from ..contract.files import open_beneath, walk
from ..contract.jobs import JobRecord, name_of, run_of
from ..contract.snapshots import RESULT_ATTEMPT, SINGLE_FILE, File, Snapshot, newest_file
from ..contract.state import NODE_DATA, DataDir, LaunchDir
from ..contract.transfers import Artifact, Artifacts, Listing, decode_name, encode_name

# Files that grow at their end can be copied while they do.
APPENDED_SUFFIXES = (".csv", ".jsonl", ".log", ".txt")


def listing(data: DataDir, run: str) -> Listing:
    """A run's logs and output, what it has written in its working folder, and its newest checkpoint."""
    job, listed_at = data.last(run).salvage(), time.time()  # First: if it has ended, the files are final.
    folder, snapshot, island = _checkpoint(data, run, job)
    saved = {name: _with_relative_link(name, entry, folder) for name, entry in snapshot["files"].items()}
    copies = {
        posixpath.normpath(folder if name.startswith(SINGLE_FILE) else f"{folder}/{name}"): entry["stamp"]
        for name, entry in saved.items()
    }
    found: Artifacts = {}
    for name, info in _files(data, run):
        stamp = [info.st_size, info.st_mtime_ns]
        artifact = Artifact(digest=None, link=None, mode=info.st_mode & 0o777, stamp=stamp)
        if stat.S_ISREG(info.st_mode):
            artifact["inode"] = info.st_ino
        elif stat.S_ISDIR(info.st_mode):
            artifact["too_deep"] = True
        if copies.get(f"{NODE_DATA.root}/{name}") == stamp:
            artifact["in_checkpoint"] = True
        present = found.get(encode_name(name.split("/", 2)[-1])) if name.startswith("earlier/") else None
        if not (present and present["stamp"] == stamp):  # Else no later launch has replaced it after all.
            found[encode_name(name)] = artifact
    checkpoint = {encode_name(f"checkpoint/{name.removeprefix(SINGLE_FILE)}"): saved[name] for name in saved}
    listed = Listing(
        files=found,
        checkpoint=cast(Artifacts, checkpoint),
        snapshot=snapshot["id"] or None,
        job=job,
        listed_at=listed_at,
        receipts=data.receipts_for(run, job["launch"]) if job else {},
    )
    return {**listed, "island": island} if island else listed


def pack(
    data: DataDir, run: str, files: Artifacts, pieces: Iterable[bundles.Piece], target: BinaryIO
) -> list[str]:
    """Write the pieces as a bundle. Leave out, and return, the files that have changed since the listing."""
    stale, areas = [], data.areas(run)
    for piece in pieces:
        start, listed = target.tell(), files[piece.name]
        area, *parts = decode_name(piece.name).split("/")
        digest = listed["digest"]
        with suppress(FileNotFoundError, WiretrainError):  # It has gone, or shrunk.
            file = holdings.open_blob(data, run, digest) if digest else open_beneath(areas[area], *parts)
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


def _checkpoint(data: DataDir, run: str, job: JobRecord | None) -> tuple[str, Snapshot, str | None]:
    """Its folder, its snapshot, and the island of the job's result if this host has a copy of that one's."""
    state = holdings.snapshot_state(data, run)
    if state and job and (copy := state.get("copies", {}).get(job.get("result", ""))):
        is_final = copy["id"][1] == RESULT_ATTEMPT or job["state"] != "succeeded"
        if is_final and copy["id"][0] == job["number"]:
            return state["folder"], copy, job["result"]
    if state and state["snapshots"] and newest_file(state["snapshots"][0]):
        return state["folder"], state["snapshots"][0], None
    return "", Snapshot(id=[], files={}), None


def _with_relative_link(name: str, entry: File, folder: str) -> File:
    if not (link := entry["link"]):
        return entry
    here = posixpath.dirname(f"{folder}/{name}")
    target = posixpath.normpath(posixpath.join(here, link))
    return (
        {**entry, "link": posixpath.relpath(target, here)} if f"{target}/".startswith(f"{folder}/") else entry
    )


def _files(data: DataDir, run: str) -> Iterator[tuple[str, os.stat_result]]:
    for folder in sorted(data.logs(run).glob("*")):
        origin = LaunchDir(folder).launch.salvage() or LaunchDir(folder).result.salvage()
        if (run_of(origin) if origin else name_of(run)) == run:
            yield from ((f"logs/{folder.name}/{name}", info) for name, info in walk(folder))
    yield from data.written(run)
    yield from ((f"earlier/{name}", info) for name, info in walk(data.earlier(run)))
