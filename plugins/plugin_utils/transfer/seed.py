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
from . import checkpoint
from .results import LABEL_FILE
from .source import entry_of

DEEPEST_LINKS = 8


def files(path: Path, checkpoint_dir: str) -> dict[str, Path]:
    """The seed's files and links, by their names in a snapshot. A link that leads out is followed."""
    _check_depth(path, PurePosixPath(checkpoint_dir).name)
    named = dict(_walk(path, path.resolve(), depth=0))
    target = PurePosixPath(checkpoint_dir)
    if path.is_file():
        named = {target.name if target.suffix and target.suffix == path.suffix else path.name: path.resolve()}
    if not any(each.is_file() and each.stat().st_size for each in named.values()):
        raise WiretrainError(
            f"job_resume_from {path} {'holds no data' if path.exists() else 'does not exist'}."
        )
    return {SINGLE_FILE + target.name: named[target.name]} if named.keys() == {target.name} else named


def packs(seed: Seed) -> Iterator[Iterator[bytes]]:
    """Joined together, they are the archive. They are not compressed, as weights hardly shrink."""
    entries, blobs = {}, {}
    for name, path in files(Path(seed["path"]), seed["checkpoint_dir"]).items():
        info = path.lstat()
        digest, link = entry_of(path, info)["digest"], None
        if digest:
            blobs[digest] = path
        else:
            link = os.path.relpath(path.resolve(), path.parent.resolve())
        stamp, mode = (
            [len(os.fsencode(link)) if link else info.st_size, info.st_mtime_ns],
            info.st_mode & 0o777,
        )
        entries[name] = File(
            digest=digest, link=link, mode=mode | 0o600, stamp=stamp, writer="job_resume_from"
        )
    first, *others = bundles.in_packs(blobs)
    yield chain([line_of(Snapshot(id=[], files=entries))], first)
    yield from others


def _walk(folder: Path, root: Path, *, depth: int) -> Iterator[tuple[str, Path]]:
    if depth > DEEPEST_LINKS:
        raise WiretrainError(f"job_resume_from has links that go round in a circle, at {folder}.")
    for parent, folders, names in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *names)):
            name, target = str(path.relative_to(folder)), path.resolve() if path.exists() else None
            if path.is_symlink() and target and target.is_relative_to(root):
                yield name, path
            elif path.is_symlink() and target and target.is_dir():
                yield from ((f"{name}/{n}", each) for n, each in _walk(target, target, depth=depth + 1))
            elif target and target.is_file():
                yield name, target


def _check_depth(path: Path, wanted: str) -> None:
    """A script would not find its checkpoint one folder further down, and would start from nothing."""
    if path.name == checkpoint.NAME or path.name == wanted:
        return
    is_results = (path / LABEL_FILE).exists() or any(path.glob("*/logs"))
    for name in (wanted, *[checkpoint.NAME] * is_results):
        if (path / name).is_dir():
            raise WiretrainError(
                f"job_resume_from {path} is one folder too high. It should hold what job_checkpoint_dir is "
                f"to hold, as {path / name} does."
            )
