"""Brings the working folder up to a manifest. It runs as the worker, so the job's links cannot trick root."""

from __future__ import annotations

import os
import shutil
import stat
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Optional

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import bundles
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.documents import Document
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError, listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import (
    BLOCK_BYTES,
    PARTIAL,
    file_digest,
    make_durable,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.schema import parse
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA, DataDir
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.transfers import (
    MANIFEST,
    Entry,
    Manifest,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import (
    Channels,
    Event,
    SyncOrders,
)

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


def keep_results(data: DataDir, run: str, label: str) -> None:
    """Copy what the run has written. A file that an earlier copy holds as it is now moves from there."""
    subprocess.run(["/bin/chmod", "-R", "u+rX", data.output(run), data.src(run)], check=False)
    others = [folder for folder in data.earlier(run).iterdir() if folder.name != label]
    copied = []
    for name, info in data.written(run):
        target, (area, _, within) = data.earlier(run) / label / name, name.partition("/")
        if not stat.S_ISREG(info.st_mode) or _is_copy(target, info):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        if same := next((other / name for other in others if _is_copy(other / name, info)), None):
            same.replace(target)
        else:
            shutil.copy2(data.areas(run)[area] / within, target)
        copied.append(target)
    make_durable(copied)


def drop_code(data: DataDir, run: str) -> None:
    """A parked run keeps only what it has written, as its next launch brings the code again."""
    sent = _files_in(data.synced(run))
    for folder in {(data.parked_src(run) / name).parent for name in sent if name.endswith(".py")}:
        shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    Sync(data.parked_src(run), data.blobs, old=sent).to({})


def prepare(data: DataDir, orders: SyncOrders) -> list[str]:
    """Return what the user should know."""
    run = orders["run"]
    if orders["parked"]:
        drop_code(data, orders["parked"])
    if orders["keep_as"]:
        try:
            keep_results(data, run, orders["keep_as"])
        except OSError as error:
            raise WiretrainError(
                f"cannot keep a copy of the last launch's results: {error}. Fetch them, and run again."
            ) from error
    unfinished = [_files_in(MANIFEST.at(path)) for path in data.unfinished_syncs(run).glob("[!.]*")]
    sync = Sync(data.current_src, data.blobs, old=_files_in(data.synced(run)), unfinished=unfinished)
    return sync.to(data.manifest(orders["code"]).require()["files"])


def _files_in(document: Document[Manifest]) -> Files:
    return (document.salvage() or Manifest(files={}))["files"]


def _is_copy(path: Path, original: os.stat_result) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError):
        found = path.lstat()
        return (found.st_size, found.st_mtime_ns) == (original.st_size, original.st_mtime_ns)
    return False


def main() -> None:
    try:
        notes = prepare(NODE_DATA, parse(SyncOrders, sys.argv[2]))
    except (OSError, WiretrainError) as error:
        sys.exit(str(error))
    for note in notes:
        Channels(Path(sys.argv[3])).tell(Event(note=note))
