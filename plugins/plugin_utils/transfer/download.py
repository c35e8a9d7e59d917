"""Chooses which of a host's files to fetch, and assembles them from bounded packs."""

from __future__ import annotations

import errno
import math
import os
import stat
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pathspec import GitIgnoreSpec

from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.files import file_digest
from ...module_utils.contract.jobs import JobRecord
from ...module_utils.contract.transfers import Artifact, Piece, decode_name
from . import ignoring

PACK_BYTES = 256 << 20  # What a fetch needs of the host's disk.
PACK_PIECES = 50_000
SHOWN_NAME = 200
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
        return cls(job_folder / "earlier" / f"before-{job['launch']}", job)

    def claims(self, path: Path) -> bool:
        written, ended = path.lstat().st_mtime, self.job["ended_at"] or math.inf
        return not self.job["started_at"] <= written <= ended

    def keep(self, path: Path, name: str) -> None:
        names = (self.folder / f"{name}{f'.{number}' * (number > 0)}" for number in count())
        target = next(each for each in names if not os.path.lexists(each))
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)


class Download:
    def __init__(
        self,
        folder: Path,
        artifacts: list[Artifact],
        patterns: list[str] | None,
        earlier: Earlier | None = None,
    ) -> None:
        self.wanted: list[Artifact] = []
        self.done: list[Artifact] = []
        self.left: defaultdict[str, list[str]] = defaultdict(list)
        self.displaced = 0  # How many of another launch's files were moved to `earlier`.
        self._folder, self._earlier = folder, earlier
        self._broken: set[str] = set()
        self._made: set[Path] = set()
        spec = None if patterns is None else ignoring.patterns(patterns)
        for artifact in artifacts:
            name = decode_name(artifact["name"])
            area, _, within = name.partition("/")
            named = area == "output" if spec is None else is_named(spec, within, name)
            if artifact.get("in_checkpoint") and not (spec and named):
                continue  # It is fetched once, with the checkpoint.
            if not named and area not in ("logs", "checkpoint"):
                self._leave(artifact, "job_fetch can name them")
            elif artifact.get("too_deep"):
                self._leave(artifact, "their paths are too long")
            elif not artifact["regular"]:
                self._leave(artifact, "links and special files are not followed")
            else:
                self._consider(artifact)

    @property
    def is_whole(self) -> bool:
        return len(self.done) == len(self.wanted)

    def packs(self) -> Iterator[list[Piece]]:
        pack: list[Piece] = []
        room = PACK_BYTES
        for artifact in self.wanted:
            for offset in range(0, artifact["size"] or 1, PACK_BYTES):
                length = min(PACK_BYTES, artifact["size"] - offset)
                if length > room or len(pack) == PACK_PIECES:
                    yield pack
                    pack, room = [], PACK_BYTES
                if artifact["name"] not in self._broken:
                    pack.append(Piece(artifact=artifact, offset=offset, length=length))
                    room -= length
        if pack:
            yield pack

    def unpack(self, pieces: list[Piece], packed: list[bool], stream: BinaryIO) -> None:
        """A file takes its name only when it is whole, so an earlier copy outlives any interruption."""
        for piece, intact in zip(pieces, packed, strict=True):
            artifact, path = piece["artifact"], self._path(piece["artifact"])
            partial = path.with_name(".wiretrain-partial")
            if not intact:
                partial.unlink(missing_ok=True)
                self._broken.add(artifact["name"])
                self._leave(artifact, "changed while being fetched")
                continue
            if path.parent not in self._made:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._made.add(path.parent)
            with partial.open("ab" if piece["offset"] else "wb") as target:
                left = piece["length"]
                while block := stream.read(min(left, 1 << 20)):
                    left -= target.write(block)
            if left:
                raise WiretrainError(f"the transfer of {path} was cut short. Fetch again.")
            if piece["offset"] + piece["length"] < artifact["size"]:
                continue
            if "blob" in artifact and file_digest(partial) != artifact["blob"]:
                partial.unlink()
                self._leave(artifact, "damaged there")
            else:
                partial.chmod(artifact["mode"] & 0o777 | 0o600)
                os.utime(partial, ns=(artifact["mtime_ns"], artifact["mtime_ns"]))
                self._make_way(path, artifact)
                partial.replace(path)
                self.done.append(artifact)

    def _consider(self, artifact: Artifact) -> None:
        try:
            info = self._path(artifact).stat()
        except FileNotFoundError:
            self.wanted.append(artifact)
        except OSError as error:
            self._leave(artifact, BLOCKED if error.errno == errno.ENOTDIR else str(error.strerror).lower())
        else:
            if stat.S_ISDIR(info.st_mode):
                self._leave(artifact, BLOCKED)
            elif not is_copy(info, artifact):
                self.wanted.append(artifact)

    def _make_way(self, path: Path, artifact: Artifact) -> None:
        name = decode_name(artifact["name"])
        # Each launch has logs of its own, so those can only have grown.
        if self._earlier and not name.startswith("logs/") and path.exists() and self._earlier.claims(path):
            self._earlier.keep(path, f"{self._folder.name}/{name}")
            self.displaced += 1

    def _leave(self, artifact: Artifact, reason: str) -> None:
        name = os.fsencode(decode_name(artifact["name"])).decode(errors="replace")
        self.left[reason].append(name if len(name) < SHOWN_NAME else f"{name[:SHOWN_NAME]}...")

    def _path(self, artifact: Artifact) -> Path:
        name = decode_name(artifact["name"])
        if name.startswith("/") or ".." in name.split("/"):
            raise WiretrainError(f"the host listed {artifact['name']}, which lies outside the job's folder.")
        return self._folder / name


def is_copy(info: os.stat_result, artifact: Artifact) -> bool:
    """To the microsecond: not every file system keeps nanoseconds."""
    return (info.st_size, info.st_mtime_ns // 1000) == (artifact["size"], artifact["mtime_ns"] // 1000)
