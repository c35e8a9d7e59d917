"""A node's checkpoint folder, and its store of the files in snapshots, named by their digests."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import stat
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import bundles
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import (
    file_digest,
    make_durable,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import (
    SINGLE_FILE,
    SNAPSHOT_STATE,
    File,
    Stamps,
    State,
)

from .intact import is_whole
from .layouts import Unit, unit_of

BLOCK_BYTES = 1 << 20
KEPT_SETS_ASIDE = 2
# Logs never come to rest, and temporary files are no checkpoint yet.
IGNORED = re.compile(r".*(\.(log|out|jsonl|csv|wandb|tmp|partial)|log[^/]*\.txt|tfevents[^/]*)", re.S)


class RealDisk:
    def __init__(self, store: Path, folder: Path) -> None:
        self._folder, self._blobs, self._aside = folder, store / "blobs", store / "set-aside"
        self._state = SNAPSHOT_STATE.at(store / "state.json")
        self._unsynced: set[Path] = set()
        self._blobs.mkdir(exist_ok=True)

    def load(self) -> State | None:
        damage: list[str] = []
        state = self._state.salvage(damage)
        for message in damage:
            print(f"{message} This node takes the other nodes' snapshots, or else its folder.", flush=True)
        return state

    def save(self, state: State) -> None:
        # The state must not name a file that a power cut could take away. The two may be on different disks.
        blobs = {path for path in self._unsynced if path.parent == self._blobs}
        for paths in (blobs, self._unsynced - blobs):
            make_durable([path for path in paths if path.exists()])
        self._unsynced.clear()
        self._state.write(state)

    def look(self) -> Stamps:
        if self._folder.is_file():
            paths = {SINGLE_FILE + self._folder.name: str(self._folder)}
        else:
            found = (
                os.path.join(parent, name)
                for parent, *names in os.walk(self._folder)
                for name in chain(*names)
            )
            paths = {
                path[len(str(self._folder)) + 1 :]: path for path in found if not IGNORED.fullmatch(path)
            }
        stamps = {}
        for name, path in paths.items():
            with suppress(FileNotFoundError):
                info = os.lstat(path)
                if stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
                    stamps[name] = [info.st_size, info.st_mtime_ns]
        return stamps

    def has_folder(self, folder: str) -> bool:
        return self._path(folder).is_dir()

    def capture(self, name: str, stamp: list[int], *, writer: str) -> File | None:
        path = self._path(name)
        with suppress(FileNotFoundError):  # The script has deleted it meanwhile.
            mode = stat.S_IMODE(path.lstat().st_mode)
            entry = File(stamp=stamp, mode=mode, digest=None, link=None, writer=writer)
            if path.is_symlink():
                return {**entry, "link": os.readlink(path)}
            if is_whole(path):
                with path.open("rb") as stream:
                    return {**entry, "digest": self.add_blob(stream)}
        return None

    def place(self, name: str, entry: File) -> None:
        path = self._path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if entry["link"] is not None:
            path.symlink_to(entry["link"])
        else:
            shutil.copyfile(self.blob(str(entry["digest"])), path)
            path.chmod(entry["mode"])
        os.utime(path, ns=(entry["stamp"][1],) * 2, follow_symlinks=False)
        self._unsynced.add(path)

    def is_intact(self, digest: str) -> bool:
        return self.blob(digest).exists() and file_digest(self.blob(digest)) == digest

    def remove(self, name: str) -> None:
        self._path(name).unlink()
        self._remove_empty_parents(name)

    def set_aside(self, name: str, epoch: list[int]) -> None:
        target = self._aside / "{:04d}-{:04d}".format(*epoch) / name
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(self._path(name), target)
        self._remove_empty_parents(name)

    def set_aside_empty_step_folders(self, epoch: list[int]) -> None:
        for parent, folders, _ in os.walk(self._folder):
            for path in [Path(parent, name) for name in folders]:
                name = str(path.relative_to(self._folder))
                files = (each for each in path.rglob("*") if not each.is_dir())
                is_step = unit_of(f"{name}/file") == Unit("step folder", name) and not path.is_symlink()
                if is_step and all(each.suffix in (".tmp", ".partial") for each in files):
                    self.set_aside(name, epoch)

    def prune_aside(self, *, before: int) -> None:
        for old in sorted(self._aside.glob("*"))[:-KEPT_SETS_ASIDE]:
            if old.stat().st_mtime_ns < before:
                shutil.rmtree(old)

    def digests(self) -> set[str]:
        return {path.name for path in self._blobs.iterdir()}

    def blob(self, digest: str) -> Path:
        return self._blobs / digest

    def add_blob(self, stream: IO[bytes]) -> str:
        digest, partial = hashlib.sha256(), self.blob("partial")
        try:
            with partial.open("wb") as blob:
                while block := stream.read(BLOCK_BYTES):
                    digest.update(block)
                    blob.write(block)
            self._unsynced.add(partial.replace(self.blob(digest.hexdigest())))
        finally:
            partial.unlink(missing_ok=True)
        return digest.hexdigest()

    def add_bundle(self, bundle: bundles.Readable) -> None:
        bundles.unpack(bundle, self._blobs)

    def drop_blob(self, digest: str) -> None:
        self.blob(digest).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        if name.startswith("/") or ".." in name.split("/"):
            raise WiretrainError(f"a snapshot names {name}, which lies outside the checkpoint folder.")
        return self._folder if name.startswith(SINGLE_FILE) else self._folder / name

    def _remove_empty_parents(self, name: str) -> None:
        """Some trainers resume from the highest-numbered folder, even if it is empty."""
        for parent in list(Path(name).parents)[:-1]:
            with suppress(OSError):
                (self._folder / parent).rmdir()
