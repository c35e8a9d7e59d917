"""Chooses which of a host's files to fetch, and assembles them from bounded packs."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from pathspec import GitIgnoreSpec

from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.transfers import Artifact, Piece, decode_name
from . import source

PACK_BYTES = 256 << 20  # What a fetch needs of the host's disk.
PACK_PIECES = 2000


def _is_named(spec: GitIgnoreSpec, *spellings: str) -> bool:
    """The last pattern that matches any spelling decides."""
    matches = [match for match in map(spec.check_file, spellings) if match.index is not None]
    return bool(matches and max(matches, key=lambda match: match.index or 0).include)


class Download:
    def __init__(self, folder: Path, artifacts: list[Artifact], patterns: list[str] | None) -> None:
        self.wanted: list[Artifact] = []
        self.done: list[Artifact] = []
        self.left: defaultdict[str, list[str]] = defaultdict(list)
        self._folder = folder
        self._broken: set[str] = set()
        spec = None if patterns is None else source.patterns(patterns)
        for artifact in artifacts:
            name = decode_name(artifact["name"])
            area, _, within = name.partition("/")
            named = area == "output" if spec is None else _is_named(spec, within, name)
            if not named and area != "logs":
                self._leave(artifact, "job_fetch can name them")
            elif not artifact["regular"]:
                self._leave(artifact, "links and special files are not followed")
            elif self._is_blocked(artifact):
                self._leave(artifact, "a fetched file is now a folder, or the reverse; move it away")
            elif not self._has(artifact):
                self.wanted.append(artifact)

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
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("ab" if piece["offset"] else "wb") as target:
                left = piece["length"]
                while block := stream.read(min(left, 1 << 20)):
                    left -= target.write(block)
            if left:
                raise WiretrainError(f"the transfer of {path} was cut short. Fetch again.")
            if piece["offset"] + piece["length"] == artifact["size"]:
                partial.chmod(artifact["mode"] & 0o777 | 0o600)
                os.utime(partial, ns=(artifact["mtime_ns"], artifact["mtime_ns"]))
                partial.replace(path)
                self.done.append(artifact)

    def _leave(self, artifact: Artifact, reason: str) -> None:
        self.left[reason].append(os.fsencode(decode_name(artifact["name"])).decode(errors="replace"))

    def _path(self, artifact: Artifact) -> Path:
        name = PurePosixPath(decode_name(artifact["name"]))
        if name.is_absolute() or ".." in name.parts:
            raise WiretrainError(f"the host listed {artifact['name']}, which lies outside the job's folder.")
        return self._folder / name

    def _is_blocked(self, artifact: Artifact) -> bool:
        path = self._path(artifact)
        return path.is_dir() or not next(parent for parent in path.parents if parent.exists()).is_dir()

    def _has(self, artifact: Artifact) -> bool:
        path = self._path(artifact)
        if not path.is_file():
            return False
        # To the microsecond: not every file system keeps nanoseconds.
        return (path.stat().st_size, path.stat().st_mtime_ns // 1000) == (
            artifact["size"],
            artifact["mtime_ns"] // 1000,
        )
