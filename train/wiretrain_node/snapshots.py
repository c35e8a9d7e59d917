"""One node's checkpoint folder, and its copies of the fleet's last two snapshots of all such folders."""

from __future__ import annotations

import fnmatch
import hashlib
import os
import shutil
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, TypedDict

from .intact import SHARD, is_whole
from .state import WiretrainError, read_document, write_document

KEPT = 2
BLOCK_BYTES = 1 << 20
# Logs never come to rest, and temporary files are no checkpoint yet.
IGNORED = ("*.log", "*log*.txt", "*.out", "*.jsonl", "*.csv", "*.wandb", "*tfevents*", "*.tmp", "*.partial")

Stamps = dict[str, list[int]]  # Name -> size and modification time.


class File(TypedDict):
    stamp: list[int]
    mode: int
    digest: str | None
    link: str | None
    writer: str


class Snapshot(TypedDict):
    id: list[int]  # Launch, attempt and a count.
    files: dict[str, File]


class State(TypedDict):
    folder: str
    epoch: list[int]  # The launch and attempt for which the folder was last restored.
    members: list[str]  # Of that attempt.
    restoring: bool
    seen: Stamps  # The folder, as far as it is in the snapshots.
    snapshots: list[Snapshot]  # The newest first.


class Changes(TypedDict):
    stamps: Stamps
    written: dict[str, File]
    deleted: list[str]
    broken: list[str]


class Store:
    def __init__(self, root: Path, folder: Path, host: str) -> None:
        self.blobs, self._folder, self._host = root / "blobs", folder, host
        self._state, self._aside = root / "state.json", root / "set-aside"
        self.blobs.mkdir(exist_ok=True)
        blank = State(folder=str(folder), epoch=[], members=[], restoring=False, seen={}, snapshots=[])
        stored = read_document(self._state)
        self.state: State = stored if stored and stored["folder"] == str(folder) else blank

    def look(self) -> Stamps:
        stamps = {}
        for parent, folders, files in os.walk(self._folder):
            for path in (Path(parent, name) for name in folders + files):
                with suppress(FileNotFoundError):
                    info = path.lstat()
                    kept = stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)
                    if kept and not any(fnmatch.fnmatch(path.name, pattern) for pattern in IGNORED):
                        stamps[str(path.relative_to(self._folder))] = [info.st_size, info.st_mtime_ns]
        return stamps

    def stage(self) -> Changes:
        """Copy what is new, so that the job may overwrite it while peers are still reading."""
        stamps, seen = self.look(), self.state["seen"]
        changes = Changes(stamps=stamps, written={}, deleted=sorted(seen.keys() - stamps.keys()), broken=[])
        for name, stamp in stamps.items():
            if seen.get(name) == stamp:
                continue
            path = self._folder / name
            mode = stat.S_IMODE(path.lstat().st_mode)
            entry = File(stamp=stamp, mode=mode, digest=None, link=None, writer=self._host)
            if path.is_symlink():
                entry["link"] = os.readlink(path)
            elif not is_whole(path) or (name.endswith(SHARD) and stamp[0] == 0 < seen.get(name, [0])[0]):
                changes["broken"].append(name)
                continue
            else:
                with path.open("rb") as stream:
                    entry["digest"] = self.add(stream)
            changes["written"][name] = entry
        return changes

    def add(self, stream: IO[bytes]) -> str:
        digest, partial = hashlib.sha256(), self.blobs / "partial"
        try:
            with partial.open("wb") as blob:
                while block := stream.read(BLOCK_BYTES):
                    digest.update(block)
                    blob.write(block)
                blob.flush()
                os.fsync(blob.fileno())
            partial.replace(self.blobs / digest.hexdigest())
        finally:
            partial.unlink(missing_ok=True)
        return digest.hexdigest()

    def lacks(self, snapshot: Snapshot) -> set[str]:
        return {digest for digest in _digests([snapshot]) if not (self.blobs / digest).exists()}

    def keep(self, snapshot: Snapshot, *, seen: Stamps | None) -> None:
        older = [
            old
            for old in self.state["snapshots"]
            if old["id"] < snapshot["id"] and old["files"] != snapshot["files"]
        ]
        self._save(
            {
                **self.state,
                "snapshots": [snapshot, *older][:KEPT],
                "seen": self.state["seen"] if seen is None else seen,
            }
        )
        self.tidy()

    def tidy(self) -> None:
        needed = _digests(self.state["snapshots"])
        for path in self.blobs.iterdir():
            if path.name not in needed:
                path.unlink()

    def restore(self, *, epoch: list[int], members: list[str], was_away: bool) -> list[str]:
        """Make the folder equal to the newest snapshot.

        Return the files that were set aside, being in none.
        """
        files, stamps = self.state["snapshots"][0]["files"], self.look()
        self._save({**self.state, "restoring": True})
        stale = [name for name in stamps if name not in files or files[name]["stamp"] != stamps[name]]
        # While a node was away, the others may have gone on from an older checkpoint than it has.
        unsaved = [name for name in stale if was_away or self.state["seen"].get(name) != stamps[name]]
        for name in stale:
            if name in unsaved:
                target = self._aside / "{:04d}-{:04d}".format(*epoch) / name
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self._folder / name, target)
            else:
                (self._folder / name).unlink()
            # Some trainers resume from the highest-numbered folder, even if it is empty.
            for parent in list(Path(name).parents)[:-1]:
                with suppress(OSError):
                    (self._folder / parent).rmdir()
        for name in files.keys() - (stamps.keys() - set(stale)):
            self._write(name, files[name])
        for old in sorted(self._aside.glob("*"))[:-KEPT]:
            shutil.rmtree(old)
        self._save(
            {**self.state, "epoch": epoch, "members": members, "restoring": False, "seen": self.look()}
        )
        return unsaved

    def _write(self, name: str, entry: File) -> None:
        path = self._folder / name
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise WiretrainError(f"a snapshot names {name}, which lies outside the checkpoint folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        if entry["link"] is not None:
            path.symlink_to(entry["link"])
        else:
            shutil.copyfile(self.blobs / str(entry["digest"]), path)
            path.chmod(entry["mode"])
        os.utime(path, ns=(entry["stamp"][1],) * 2, follow_symlinks=False)

    def _save(self, state: State) -> None:
        write_document(self._state, state)
        self.state = state


def merge(old: Snapshot, changes: Mapping[str, Changes], *, id: list[int]) -> Snapshot:
    """`changes` is in rank order. Where two hosts wrote one name, the lower rank's file wins."""
    deleted = {name for each in changes.values() for name in each["deleted"]}
    files = {name: entry for name, entry in old["files"].items() if name not in deleted}
    for each in reversed(list(changes.values())):
        files.update(each["written"])
    return Snapshot(id=id, files=files)


def writers(snapshot: Snapshot) -> set[str]:
    return {entry["writer"] for entry in snapshot["files"].values()}


def unless_wiped(changes: Mapping[str, Changes]) -> dict[str, Changes]:
    """A folder that has become empty was lost, unless the script has deleted the same files elsewhere."""
    meant = {name for each in changes.values() if each["stamps"] for name in each["deleted"]}
    return {
        host: each for host, each in changes.items() if each["stamps"] or meant.issuperset(each["deleted"])
    }


def doubt(old: Snapshot, changes: Mapping[str, Changes], *, gone: set[str], cut_short: bool) -> str | None:
    """Why the changes since a snapshot might not make up a whole checkpoint."""
    wrote, known = {host for host, each in changes.items() if each["written"]}, writers(old)
    sharded = len(wrote) > 1 or any(
        name.endswith(SHARD) for each in changes.values() for name in each["written"]
    )
    if broken := [f"{name} on {host}" for host, each in changes.items() for name in each["broken"]]:
        return f"{broken[0]} is half-written"
    if lost := sorted(gone if sharded else gone & known):
        return f"what {lost[0]} wrote since is lost"
    if cut_short and wrote & known and (late := sorted((known - wrote) & changes.keys())):
        return f"{late[0]} had not yet written its part"
    return None


def _digests(snapshots: list[Snapshot]) -> set[str]:
    return {
        entry["digest"] for snapshot in snapshots for entry in snapshot["files"].values() if entry["digest"]
    }
