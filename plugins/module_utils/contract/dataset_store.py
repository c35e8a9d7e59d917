"""The versions of the datasets on one host, and the one of each that jobs see.

A version is a folder that never changes once it is whole, and shares its unchanged files with the others
through hard links. What jobs see at /job/data/NAME is one more tree of such links, the view. It changes only
while no job runs. A job that edits a file in the view thereby edits all versions that share it, so a version
is checked before it becomes the view.
"""

import fcntl
import os
import subprocess
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Optional

from .datasets import UNFINISHED, Push, Stored, stamp_of
from .documents import Document, Format
from .errors import WiretrainError
from .files import digest_of, remove_tree, walk, write_atomically
from .state import DataDir

PUSH = Format(Push, mode=0o644)
STAMPS = ".stamps"  # Ends the name of a digest of a version's names, sizes and times.
UNRECORDED = Push(source=None, number=0)


class DatasetStore:
    def __init__(self, data: DataDir, name: str) -> None:
        self.name, self.root, self.view = name, data.dataset_versions / name, data.datasets / name
        self._data, self._current = data, data.pushed / name
        self._shown = self.root / "shown"  # Names the version that the view is made of.

    @classmethod
    def all(cls, data: DataDir) -> list["DatasetStore"]:
        return [cls(data, path.name) for path in sorted(data.pushed.glob("[!.]*"))]

    def version(self, version: str) -> Path:
        return self.root / version

    def staged(self, version: str) -> Path:
        return self.root / f"{version}{UNFINISHED}"

    def stored(self) -> Stored:
        current = _text_of(self._current)
        if not self.root.exists():
            return Stored(current=current, versions={current: UNRECORDED} if current else {})
        pushes = {path.stem: PUSH.at(path).salvage() for path in self.root.glob("[!.]*.json")}
        versions = {name: push for name, push in pushes.items() if push and self.version(name).is_dir()}
        return Stored(current=current, versions=versions)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The host's modules and its node both change the store."""
        self._data.dataset_versions.mkdir(exist_ok=True)
        with (self._data.dataset_versions / f".{self.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def open(self) -> None:
        """Release 0.4.0 kept only the view, which becomes the first version. No file is copied."""
        self._data.pushed.mkdir(exist_ok=True)
        self._data.datasets.mkdir(exist_ok=True)
        self._current.touch()
        if self.root.exists():
            return
        making, current = self.root.with_name(f".{self.name}.new"), _text_of(self._current)
        remove_tree(making)
        making.mkdir()
        if self.view.is_dir():
            self._link(self.view, making / (current or f"unknown{UNFINISHED}"))
        if self.view.is_dir() and current:
            PUSH.at(making / f"{current}.json").write(UNRECORDED)
            write_atomically(making / f"{current}{STAMPS}", _stamps_in(self.view).encode())
            write_atomically(making / self._shown.name, current.encode())
        making.rename(self.root)

    def seal(self, version: str, push: Push) -> None:
        """What was staged becomes a whole version. It replaces an earlier copy, which may be damaged."""
        if _text_of(self._shown) == version:
            self._shown.unlink()
        remove_tree(replaced := self.root / "replaced")
        with suppress(FileNotFoundError):
            self.version(version).rename(replaced)
        write_atomically(self._stamps(version), _stamps_in(self.staged(version)).encode())
        self.staged(version).rename(self.version(version))
        self._push(version).write(push)
        remove_tree(replaced)

    def publish(self, version: str) -> None:
        write_atomically(self._current, version.encode(), mode=0o644)

    def show(self, version: Optional[str]) -> bool:
        """Return whether jobs now see it. With None or an edited version, they see no dataset of the name."""
        is_unopened = not self.root.exists()
        if (
            version
            and self.view.exists()
            and version == _text_of(self._current if is_unopened else self._shown)
        ):
            return True
        self.open()
        self._shown.unlink(missing_ok=True)
        self._discard(self.view)
        if not version or _text_of(self._stamps(version)) != _stamps_in(self.version(version)):
            return False
        remove_tree(making := self.root / "view")
        self._link(self.version(version), making)
        making.rename(self.view)
        write_atomically(self._shown, version.encode())
        return True

    def superseded(self, needed: Collection[Optional[str]]) -> list[str]:
        """The versions before the current one, but for those that jobs need."""
        stored = self.stored()
        last = stored["versions"].get(stored["current"] or "", UNRECORDED)["number"]
        return [
            name for name, push in stored["versions"].items() if push["number"] < last and name not in needed
        ]

    def prune(self, needed: Collection[Optional[str]]) -> None:
        for version in self.superseded(needed):
            self._push(version).delete()
            self._stamps(version).unlink(missing_ok=True)
            self._discard(self.version(version))

    def unfinished(self) -> list[Path]:
        """What interrupted pushes have left, or running ones, newest first."""
        return sorted(self.root.glob(f"*{UNFINISHED}"), key=lambda path: -path.stat().st_mtime)

    def remove(self) -> None:
        self.show(None)
        self._current.unlink()
        remove_tree(self.root)

    def _push(self, version: str) -> Document[Push]:
        return PUSH.at(self.root / f"{version}.json")

    def _stamps(self, version: str) -> Path:
        return self.root / f"{version}{STAMPS}"

    def _discard(self, folder: Path) -> None:
        """No one ever sees half of it."""
        remove_tree(discarded := self.root / "discarded")
        with suppress(FileNotFoundError):
            folder.rename(discarded)
        remove_tree(discarded)

    def _link(self, source: Path, target: Path) -> None:
        """As the source's owner, since a job can put links there that root must not follow."""
        owner, root = source.lstat(), self._data.root
        target.mkdir()
        os.chown(target, owner.st_uid, owner.st_gid)
        places = [str(path.relative_to(root)) for path in (source, target)]
        command = ["/bin/cp", "--archive", "--link", "--no-target-directory", *places]
        done = subprocess.run(
            command, cwd=root, user=owner.st_uid, group=owner.st_gid, capture_output=True, check=False
        )
        if done.returncode:
            said = done.stderr[-500:].decode(errors="replace").strip()
            raise WiretrainError(f"cannot link the files of the dataset {self.name}: {said}")


def show_all(data: DataDir, versions: Mapping[str, str]) -> list[str]:
    """Show these versions, and the current one of any other dataset. Return those that this host lacks."""
    shown = set()
    for store in DatasetStore.all(data):
        with store.locked():
            stored = store.stored()
            version = versions.get(store.name, stored["current"])
            if store.show(version if version in stored["versions"] else None):
                shown.add(store.name)
    return sorted(versions.keys() - shown)


def _stamps_in(folder: Path) -> str:
    return digest_of({name: stamp_of(info) for name, info in walk(folder)})


def _text_of(path: Path) -> Optional[str]:
    with suppress(FileNotFoundError):
        return path.read_text() or None
    return None
