"""A node's checkpoint folder, and its store of the files in snapshots, named by their digests."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import bundles
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import (
    BLOCK_BYTES,
    PARTIAL,
    file_digest,
    make_durable,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import RECORD, Record
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import (
    SINGLE_FILE,
    SNAPSHOT_STATE,
    File,
    Stamps,
    State,
)

from . import intact
from .layouts import NUMBER, parents

KEPT_SETS_ASIDE = 2
LARGE_BYTES = 16 << 20


class Look(NamedTuple):
    stamps: Stamps
    folders: set[str]  # With "" for the checkpoint folder itself.


class Disk(Protocol):
    """Any method may raise OSError."""

    def load(self) -> State | None: ...

    def save(self, state: State) -> None: ...

    def load_record(self) -> Record | None: ...

    def save_record(self, record: Record) -> None: ...

    def look(self) -> Look: ...

    def stamp(self, name: str) -> list[int] | None: ...

    def is_open(self, name: str) -> bool:
        """For writing, in any process."""

    def describe(self, name: str, stamp: list[int], *, writer: str) -> File: ...

    def capture(self, entry: File) -> File | None:
        """Copy a file of the folder to a blob. Return None if it is no longer as described."""

    def place(self, name: str, entry: File) -> None:
        """Copy a blob to the folder."""

    def is_intact(self, digest: str) -> bool: ...

    def remove(self, name: str) -> None: ...

    def set_aside(self, name: str, epoch: list[int]) -> None: ...

    def remove_empty(self, folders: Collection[str]) -> None:
        """Those of these that have a number, as some scripts resume from the highest even if it is empty."""

    def prune_aside(self, *, before: int) -> None:
        """Delete old sets of files that were set aside before this modification time."""

    def digests(self) -> set[str]: ...

    def drop_blob(self, digest: str) -> None: ...

    def free(self) -> None:
        """Give back the room of removed files and dropped blobs, which a worker should not wait for."""


class RealDisk:
    def __init__(self, store: Path, folder: Path) -> None:
        self._folder, self._blobs, self._aside = folder, store / "blobs", store / "set-aside"
        self._state, self._record = SNAPSHOT_STATE.at(store / "state.json"), RECORD.at(store / "journal.json")
        self._unsynced: set[Path] = set()
        self._syncing = threading.Lock()
        self._unlinked: list[int] = []
        self._blobs.mkdir(exist_ok=True)
        for path in self._blobs.glob("*partial*"):
            path.unlink()

    def load(self) -> State | None:
        damage: list[str] = []
        state = self._state.salvage(damage)
        for message in damage:
            print(f"{message} This node takes the other nodes' snapshots, or else its folder.", flush=True)
        return state

    def save(self, state: State) -> None:
        self._sync()
        self._state.write(state)

    def load_record(self) -> Record | None:
        return self._record.salvage()

    def save_record(self, record: Record) -> None:
        self._sync()
        self._record.write(record)

    def look(self) -> Look:
        if self._folder.is_file():
            name = SINGLE_FILE + self._folder.name
            return Look({name: stamp} if (stamp := self.stamp(name)) else {}, set())
        look, pending = Look({}, set()), [""]
        while pending:
            folder = pending.pop()
            with (
                suppress(FileNotFoundError, NotADirectoryError),
                os.scandir(f"{self._folder}/{folder}") as found,
            ):
                look.folders.add(folder.removesuffix("/"))
                for each in found:
                    with suppress(FileNotFoundError):
                        info = each.stat(follow_symlinks=False)
                        if stat.S_ISDIR(info.st_mode):
                            pending.append(f"{folder}{each.name}/")
                        elif each.name != PARTIAL and (stamp := _stamp_of(info)):
                            look.stamps[folder + each.name] = stamp
        return look

    def stamp(self, name: str) -> list[int] | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return _stamp_of(self._path(name).lstat())
        return None

    def link(self, name: str) -> str | None:
        with suppress(OSError):
            return os.readlink(self._path(name))
        return None

    def is_open(self, name: str) -> bool:
        """Linux refuses a read lease on such a file. One who opens it meanwhile sends a harmless signal."""
        with (
            suppress(OSError),
            open(os.open(self._path(name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file,
        ):
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                return True
        return False

    def describe(self, name: str, stamp: list[int], *, writer: str) -> File:
        entry = File(stamp=stamp, mode=0o644, digest=None, link=self.link(name), writer=writer)
        with suppress(FileNotFoundError, NotADirectoryError):
            entry["mode"] = stat.S_IMODE(self._path(name).lstat().st_mode)
        return entry if entry["link"] is not None else {**entry, "origin": name}

    def capture(self, entry: File) -> File | None:
        """Of a log, it copies as much as there was."""
        path, stamp = self._path(entry["origin"]), entry["stamp"]
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError), path.open("rb") as stream:

            def is_as_described() -> bool:
                now = os.fstat(stream.fileno())
                return now.st_size >= stamp[0] if entry.get("is_log") else _stamp_of(now) == stamp

            if is_as_described():
                digest = self._add_blob(stream, stamp[0])
                if is_as_described():
                    return intact.judged({**entry, "digest": digest}, path.name, self.blob(digest))
        return None

    def place(self, name: str, entry: File) -> None:
        """No reader sees half of it."""
        path = self._path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        (partial := path.with_name(PARTIAL)).unlink(missing_ok=True)
        try:
            if entry["link"] is not None:
                partial.symlink_to(entry["link"])
            else:
                shutil.copyfile(self.blob(str(entry["digest"])), partial)
                partial.chmod(entry["mode"])
            os.utime(partial, ns=(entry["stamp"][1],) * 2, follow_symlinks=False)
            self._unsynced.add(partial.replace(path))
        finally:
            partial.unlink(missing_ok=True)

    def make_folder(self, name: str) -> None:
        self._path(name).mkdir(parents=True, exist_ok=True)

    def is_intact(self, digest: str) -> bool:
        return self.blob(digest).exists() and file_digest(self.blob(digest)) == digest

    def remove(self, name: str) -> None:
        self._unlink(self._path(name))
        self.remove_empty(list(parents(name)))

    def set_aside(self, name: str, epoch: list[int]) -> None:
        target = self._aside / "{:04d}-{:04d}".format(*epoch) / name
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(self._path(name), target)
        self.remove_empty(list(parents(name)))

    def remove_empty(self, folders: Collection[str]) -> None:
        for folder in sorted(filter(NUMBER.search, folders), reverse=True):
            with suppress(OSError):
                self._path(folder).rmdir()

    def prune_aside(self, *, before: int) -> None:
        for old in sorted(self._aside.glob("*"))[:-KEPT_SETS_ASIDE]:
            if old.stat().st_mtime_ns < before:
                shutil.rmtree(old)

    def digests(self) -> set[str]:
        return {name for name in os.listdir(self._blobs) if "partial" not in name}

    def blob(self, digest: str) -> Path:
        return self._blobs / digest

    def add_bundle(self, bundle: bundles.Readable) -> None:
        bundles.unpack(bundle, self._blobs)

    def drop_blob(self, digest: str) -> None:
        self._unlink(self.blob(digest))

    def free(self) -> None:
        with suppress(IndexError):
            while True:
                os.close(self._unlinked.pop())

    def _add_blob(self, stream: IO[bytes], size: int) -> str:
        digest, (descriptor, partial) = hashlib.sha256(), tempfile.mkstemp(dir=self._blobs, prefix="partial")
        try:
            with open(descriptor, "wb") as blob:
                os.fchmod(descriptor, 0o644)
                while block := stream.read(min(BLOCK_BYTES, size - blob.tell())):
                    digest.update(block)
                    blob.write(block)
            self._unsynced.add(Path(partial).replace(self.blob(digest.hexdigest())))
        finally:
            Path(partial).unlink(missing_ok=True)
        return digest.hexdigest()

    def _unlink(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            if path.lstat().st_size > LARGE_BYTES:
                self._unlinked.append(os.open(path, os.O_PATH))
            path.unlink()

    def _sync(self) -> None:
        """No document may name a file that a power cut could take. The two may be on different disks."""
        with self._syncing:
            unsynced = self._unsynced.copy()
            blobs = {path for path in unsynced if path.parent == self._blobs}
            for paths in (blobs, unsynced - blobs):
                make_durable([path for path in paths if path.exists()])
            self._unsynced -= unsynced

    def _path(self, name: str) -> Path:
        if name.startswith("/") or ".." in name.split("/"):
            raise WiretrainError(f"a snapshot names {name}, which lies outside the checkpoint folder.")
        return self._folder if name.startswith(SINGLE_FILE) else self._folder / name


def _stamp_of(info: os.stat_result) -> list[int] | None:
    is_kept = stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)
    return [info.st_size, info.st_mtime_ns] if is_kept else None
