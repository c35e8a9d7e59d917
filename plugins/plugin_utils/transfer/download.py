"""Chooses which of a host's files to fetch, and assembles them from bounded packs."""

from __future__ import annotations

import errno
import math
import os
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pathspec import GitIgnoreSpec

from ...module_utils.contract import bundles
from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.files import PARTIAL
from ...module_utils.contract.jobs import JobRecord
from ...module_utils.contract.transfers import Artifact, Artifacts, decode_name
from . import ignoring

SHOWN_NAME = 200
EARLIER = "earlier"
NOT_FOLLOWED = "links and special files are not followed"
BLOCKED = "a fetched file is now a folder, or the reverse; move it away"


def is_named(spec: GitIgnoreSpec, *spellings: str, default: bool = False) -> bool:
    """The last pattern that matches any spelling decides."""
    matches = [match for match in map(spec.check_file, spellings) if match.index is not None]
    return bool(max(matches, key=lambda match: match.index or 0).include) if matches else default


class Earlier(NamedTuple):
    """Tells which fetched files are another launch's, by their times, and says where those are kept."""

    folder: Path
    job: JobRecord

    @classmethod
    def of(cls, job_folder: Path, job: JobRecord) -> Earlier:
        return cls(job_folder / EARLIER / f"before-{job['launch']}", job)

    def is_from_other_launch(self, path: Path) -> bool:
        written, ended = path.lstat().st_mtime, self.job["ended_at"] or math.inf
        return not self.job["started_at"] <= written <= ended

    def keep(self, path: Path, name: str) -> None:
        move_aside(path, self.folder / name)


def move_aside(path: Path, target: Path) -> None:
    """If the target is taken, it gets a number after its name."""
    names = (Path(f"{target}{f'.{number}' * (number > 0)}") for number in count())
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(next(each for each in names if not os.path.lexists(each)))


class Download:
    def __init__(
        self, folder: Path, files: Artifacts, patterns: list[str] | None, earlier: Earlier | None = None
    ) -> None:
        self.wanted: Artifacts = {}
        self.done: Artifacts = {}
        self.left: defaultdict[str, list[str]] = defaultdict(list)
        self.earlier_folders: set[Path] = set()  # Those that have got files of another launch.
        self._folder, self._earlier = folder, earlier
        self._stale: set[str] = set()
        self._made: set[Path] = set()
        spec = None if patterns is None else ignoring.patterns(patterns)
        for encoded, artifact in files.items():
            name = decode_name(encoded)
            original = name.split("/", 2)[-1] if name.startswith(f"{EARLIER}/") else name
            area, _, within = original.partition("/")
            named = area == "output" if spec is None else is_named(spec, within, original)
            if artifact.get("in_checkpoint") and not (spec and named):
                continue  # It is fetched once, with the checkpoint.
            if not named and area not in ("logs", "checkpoint"):
                if not self._has(name, artifact):  # An earlier fetch may have named it.
                    self._leave(name, "job_fetch can name them")
            elif artifact.get("too_deep"):
                self._leave(name, "their paths are too long")
            elif not (artifact["digest"] or "inode" in artifact):
                self._leave(name, NOT_FOLLOWED)
            elif self._needs(name, artifact):
                self.wanted[encoded] = artifact

    @property
    def is_whole(self) -> bool:
        return len(self.done) == len(self.wanted)

    @property
    def results_left(self) -> list[str]:
        return [name for reason, names in self.left.items() if reason != NOT_FOLLOWED for name in names]

    def packs(self) -> Iterator[list[bundles.Piece]]:
        for pack in bundles.packs({name: artifact["stamp"][0] for name, artifact in self.wanted.items()}):
            if pieces := [piece for piece in pack if piece.name not in self._stale]:
                yield pieces

    def unpack(self, pieces: list[bundles.Piece], stale: list[str], pack: BinaryIO) -> None:
        """A file takes its name only when it is whole, so an earlier copy outlives any interruption."""
        self._stale.update(stale)
        for piece in pieces:
            name, artifact = decode_name(piece.name), self.wanted[piece.name]
            path = self._path(name)
            partial = path.with_name(PARTIAL)
            if piece.name in self._stale:
                partial.unlink(missing_ok=True)
                self._leave(name, "changed while being fetched")
                continue
            if pack.read(len(piece.header)) != piece.header:
                raise WiretrainError(f"the transfer of {path} was cut short. Fetch again.")
            if path.parent not in self._made:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._made.add(path.parent)
            if not bundles.receive(piece, pack, partial, artifact["digest"]):
                partial.unlink()
                self._leave(name, "damaged there")
            elif piece.is_last:
                partial.chmod(artifact["mode"] & 0o777 | 0o600)
                os.utime(partial, ns=(artifact["stamp"][1],) * 2)
                self._make_way(name, path)
                partial.replace(path)
                self.done[piece.name] = artifact

    def _path(self, name: str) -> Path:
        """What a host has kept of an earlier launch goes where a fetch would have moved it."""
        if self._earlier and name.startswith(f"{EARLIER}/") and name.count("/") > 1:
            _, label, original = name.split("/", 2)
            return self._earlier.folder.with_name(label) / self._folder.name / original
        return self._folder / name

    def _has(self, name: str, artifact: Artifact) -> bool:
        with suppress(OSError):
            return is_copy(self._path(name).lstat(), artifact)
        return False

    def _needs(self, name: str, artifact: Artifact) -> bool:
        if name.startswith("/") or ".." in name.split("/"):
            raise WiretrainError(f"the host listed {name!r}, which lies outside the job's folder.")
        try:
            info = self._path(name).stat()
        except FileNotFoundError:
            return True
        except OSError as error:
            self._leave(name, BLOCKED if error.errno == errno.ENOTDIR else str(error.strerror).lower())
            return False
        if stat.S_ISDIR(info.st_mode):
            self._leave(name, BLOCKED)
            return False
        return not is_copy(info, artifact)

    def _make_way(self, name: str, path: Path) -> None:
        # Each launch has logs of its own, so those can only have grown.
        if not self._earlier or name.startswith("logs/"):
            return
        if name.startswith(f"{EARLIER}/"):
            self.earlier_folders.add(self._earlier.folder.with_name(name.split("/")[1]))
        elif path.exists() and self._earlier.is_from_other_launch(path):
            self._earlier.keep(path, f"{self._folder.name}/{name}")
            self.earlier_folders.add(self._earlier.folder)

    def _leave(self, name: str, reason: str) -> None:
        shown = os.fsencode(name).decode(errors="replace")
        self.left[reason].append(shown if len(shown) < SHOWN_NAME else f"{shown[:SHOWN_NAME]}...")


def is_copy(info: os.stat_result, artifact: Artifact) -> bool:
    """Times are compared to the microsecond, as not every file system keeps nanoseconds."""
    size, mtime_ns = artifact["stamp"]
    return (info.st_size, info.st_mtime_ns // 1000) == (size, mtime_ns // 1000)
