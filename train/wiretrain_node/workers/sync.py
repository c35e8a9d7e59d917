"""Brings the working folder up to a manifest. It runs as the worker, so the job's links cannot trick root."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Optional

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import bundles
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError, listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import (
    BLOCK_BYTES,
    PARTIAL,
    file_digest,
    make_durable,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.transfers import (
    MANIFEST,
    Entry,
    Manifest,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import Channels, Event

Files = Mapping[str, Entry]
Content = tuple[Optional[str], Optional[str]]  # A file's digest, and a link's target.
FOLDER = (None, None)


class Sync:
    """Never deletes what the job has written. If a sent file needs its name, the job's file is renamed."""

    def __init__(self, folder: Path, blobs: Path, *, old: Files, unfinished: Sequence[Files] = ()) -> None:
        """`old` was synced to the end. Each of `unfinished` was begun since, and may have left any file."""
        self._folder, self._blobs, self._old, self._earlier = folder, blobs, old, [old, *unfinished]
        self._written: list[Path] = []
        self._edited: list[str] = []
        self._damaged: list[str] = []
        self._displaced: list[str] = []

    def to(self, new: Files) -> list[str]:
        """Return what the user should know."""
        for name in sorted({name for files in self._earlier for name in files} - new.keys(), reverse=True):
            path = self._folder / name
            with suppress(OSError):  # A folder in which the job has written.
                if self._was_sent(name, found := _content_of(path)):
                    path.rmdir() if found == FOLDER else path.unlink()
        for name, entry in sorted(new.items()):
            self._update(name, entry)
        make_durable(self._written)
        notes = {
            "Kept as the job has changed them, so they differ from job_src": self._edited,
            "Sent again, as they were cut short": self._damaged,
            "Written by the job and now sent in job_src, so the job's versions were renamed": self._displaced,
        }
        return [f"{what}: {listed(names)}." for what, names in notes.items() if names]

    def _update(self, name: str, entry: Entry) -> None:
        path = self._folder / name
        found, is_same = _content_of(path), self._old.get(name) == entry
        if found == _content_in(entry):
            if not is_same:
                _set_mode(path, entry)
            return
        if found is not None and found != FOLDER and self._was_sent(name, found):
            path.unlink()
        elif found is not None and self._is_cut_short(path, entry):
            self._damaged.append(name)
            _set_aside(path) if path.stat().st_size else path.unlink()
        elif found is not None and is_same and _content_in(entry) != FOLDER:
            self._edited.append(name)
            return
        elif found is not None:
            self._displaced.append(str(_set_aside(path).relative_to(self._folder)))
        self._create(path, entry)

    def _was_sent(self, name: str, found: Content | None) -> bool:
        return any(name in files and _content_in(files[name]) == found for files in self._earlier)

    def _is_cut_short(self, path: Path, entry: Entry) -> bool:
        """A power cut leaves the start of a file, perhaps followed by zeros."""
        if entry["digest"] is None or path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as found, (self._blobs / entry["digest"]).open("rb") as sent:
            while block := found.read(BLOCK_BYTES):
                if not sent.read(BLOCK_BYTES).startswith(block.rstrip(b"\0")):
                    return False
        return True

    def _create(self, path: Path, entry: Entry) -> None:
        if entry["link"] is not None:
            path.symlink_to(entry["link"])
        elif entry["digest"] is not None:
            partial, size = path.with_name(PARTIAL), (self._blobs / entry["digest"]).stat().st_size
            with (self._blobs / entry["digest"]).open("rb") as blob:
                is_sound = bundles.receive(
                    bundles.Piece(path.name, size, 0, size), blob, partial, entry["digest"]
                )
            if not is_sound:
                partial.unlink()
                raise WiretrainError(f"the stored copy of {path} is damaged. Run again to send it anew.")
            partial.rename(path)
        else:
            path.mkdir()
        _set_mode(path, entry)
        self._written.append(path)


def _content_in(entry: Entry) -> Content:
    return entry["digest"], entry["link"]


def _content_of(path: Path) -> Content | None:
    """None if there is nothing. A file that the job has made unreadable is made readable again."""
    try:
        mode = path.lstat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISLNK(mode):
        return None, os.readlink(path)
    needed = stat.S_IRWXU if stat.S_ISDIR(mode) else stat.S_IRUSR
    if mode & needed != needed:
        path.chmod(mode | needed)
    return FOLDER if stat.S_ISDIR(mode) else (file_digest(path) if stat.S_ISREG(mode) else "special", None)


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.job-{number}") for number in count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def _set_mode(path: Path, entry: Entry) -> None:
    if entry["link"] is None:
        # The copy is writable even if the original lies in a read-only place.
        path.chmod(entry["mode"] | (0o600 if entry["digest"] else 0o700))


def main() -> None:
    job, code, channels = sys.argv[2:]
    documents = [NODE_DATA.synced(job), *map(MANIFEST.at, NODE_DATA.unfinished_syncs(job).glob("[!.]*"))]
    old, *unfinished = ((document.salvage() or Manifest(files={}))["files"] for document in documents)
    try:
        new = NODE_DATA.manifest(code).require()["files"]
        notes = Sync(NODE_DATA.current_src, NODE_DATA.blobs, old=old, unfinished=unfinished).to(new)
    except (OSError, WiretrainError) as error:
        sys.exit(str(error))
    for note in notes:
        print(note)
        Channels(Path(channels)).tell(Event(note=note))
