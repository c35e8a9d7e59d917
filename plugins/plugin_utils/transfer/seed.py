"""job_resume_from as an archive that a node can take in."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ...module_utils.contract import holdings
from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.files import file_digest
from ...module_utils.contract.snapshots import (
    SINGLE_FILE,
    File,
    Snapshot,
)
from ...module_utils.contract.transfers import Seed

PIECE_BYTES = 256 << 20  # What sending needs of the controller's disk and the SSH user's.


def files(path: Path, checkpoint_dir: str) -> dict[str, Path]:
    """The seed's files, by their names in a snapshot. A link counts as the file that it leads to."""
    found = (Path(parent, name) for parent, _, names in os.walk(path) for name in names)
    named = {str(each.relative_to(path)): each for each in found if each.is_file()}
    target = PurePosixPath(checkpoint_dir)
    if path.is_file():
        named = {target.name if target.suffix and target.suffix == path.suffix else path.name: path}
    if not any(each.stat().st_size for each in named.values()):
        raise WiretrainError(
            f"job_resume_from {path} {'holds no data' if path.exists() else 'does not exist'}."
        )
    return {SINGLE_FILE + target.name: named[target.name]} if named.keys() == {target.name} else named


def pieces(seed: Seed, piece: Path) -> Iterator[int]:
    """Write the archive to `piece`, a part at a time, and yield where in the archive that part begins."""
    paths = files(Path(seed["path"]), seed["checkpoint_dir"])
    entries = {name: _entry(path) for name, path in paths.items()}
    contents = {str(entries[name]["digest"]): path for name, path in paths.items()}
    opened = ((digest, path.open("rb")) for digest, path in contents.items())
    blocks, offset = holdings.archive(Snapshot(id=[], files=entries), opened), 0
    while True:
        with piece.open("wb") as stream:
            while stream.tell() < PIECE_BYTES and (block := next(blocks, None)):
                stream.write(block)
        if not (size := piece.stat().st_size):
            return
        yield offset
        offset += size


def _entry(path: Path) -> File:
    info = path.stat()
    stamp, mode = [info.st_size, info.st_mtime_ns], info.st_mode & 0o777 | 0o600
    return File(stamp=stamp, mode=mode, digest=file_digest(path), link=None, writer="job_resume_from")
