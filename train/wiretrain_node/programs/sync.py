"""Brings the working folder up to a manifest. It runs as the worker, so the job's links cannot trick root."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import file_digest
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.transfers import Manifest, SourceFile

Files = Mapping[str, SourceFile]


def sync(folder: Path, blobs: Path, *, old: Files, new: Files) -> None:
    """What the job has written stays: where it is, or beside a newer file that needs its name."""
    for name in sorted(old.keys() - new.keys(), reverse=True):
        path = folder / name
        if _holds(path, old[name]):
            with suppress(OSError):  # A folder in which the job has written.
                path.rmdir() if _is_folder(old[name]) else path.unlink()
    for name, entry in sorted(new.items()):
        path = folder / name
        if os.path.lexists(path):
            if old.get(name) == entry:
                continue
            if _holds(path, entry):
                _set_mode(path, entry)
                continue
            if name in old and not _is_folder(old[name]) and _holds(path, old[name]):
                path.unlink()
            else:
                _set_aside(path)
        _create(path, entry, blobs)


def _is_folder(entry: SourceFile) -> bool:
    return entry["digest"] is None and entry["link"] is None


def _holds(path: Path, entry: SourceFile) -> bool:
    if path.is_symlink():
        return os.readlink(path) == entry["link"]
    return path.is_dir() if _is_folder(entry) else path.is_file() and file_digest(path) == entry["digest"]


def _set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.name}.job-{number}") for number in count(1))
    aside = next(name for name in names if not os.path.lexists(name))
    path.rename(aside)
    print(f"{path} was written by the job and is now sent in job_src; the job's version is {aside.name}")


def _create(path: Path, entry: SourceFile, blobs: Path) -> None:
    if entry["link"] is not None:
        path.symlink_to(entry["link"])
    elif entry["digest"] is not None:
        partial = path.with_name(".wiretrain-partial")
        shutil.copyfile(blobs / entry["digest"], partial)
        partial.rename(path)
    else:
        path.mkdir()
    _set_mode(path, entry)


def _set_mode(path: Path, entry: SourceFile) -> None:
    if entry["link"] is None:
        # The copy is writable even if the original lies in a read-only place.
        path.chmod(entry["mode"] | (0o700 if _is_folder(entry) else 0o600))


def main() -> None:
    job, code = sys.argv[2:]
    old = NODE_DATA.synced(job).read() or Manifest(files={})
    new = NODE_DATA.manifest(code).require()
    sync(NODE_DATA.current_src, NODE_DATA.blobs, old=old["files"], new=new["files"])
