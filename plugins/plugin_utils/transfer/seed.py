"""job_resume_from as an archive: a snapshot, and then the bundle of its files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path, PurePosixPath

from ...module_utils.contract import bundles
from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.messages import line_of
from ...module_utils.contract.snapshots import SINGLE_FILE, File, Snapshot
from ...module_utils.contract.transfers import Seed
from .source import entry_of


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


def packs(seed: Seed) -> Iterator[Iterator[bytes]]:
    """Joined together, they are the archive. They are not compressed, as weights hardly shrink."""
    entries, blobs = {}, {}
    for name, path in files(Path(seed["path"]), seed["checkpoint_dir"]).items():
        info = path.stat()
        entry, stamp = entry_of(path, info), [info.st_size, info.st_mtime_ns]
        entry["mode"] |= 0o600
        entries[name] = File(**entry, stamp=stamp, writer="job_resume_from")
        blobs[str(entry["digest"])] = path
    first, *others = bundles.in_packs(blobs)
    yield chain([line_of(Snapshot(id=[], files=entries))], first)
    yield from others
