"""Fetches a job's checkpoint so that results/JOB/checkpoint is always one whole state."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from ...module_utils.contract.transfers import Artifact, decode_name
from .download import Download, Earlier, is_copy

NAME = "checkpoint"


def fetch(
    job_folder: Path, artifacts: list[Artifact], earlier: Earlier, transfer: Callable[[Download], None]
) -> Download | None:
    """It is put together beside the one that is there, which gives way only to a whole successor.

    None if that one is newer, as when this host dropped out of the job early.
    """
    present, staging = job_folder / NAME, job_folder / ".fetching"
    wanted = {decode_name(artifact["name"]): artifact for artifact in artifacts if artifact["regular"]}
    held = {str(path.relative_to(job_folder)): path for path in present.rglob("*") if not path.is_dir()}
    kept = {name for name in held.keys() & wanted.keys() if is_copy(held[name].stat(), wanted[name])}
    if kept == held.keys() == wanted.keys():
        return Download(job_folder, artifacts, None)
    newest = max((artifact["mtime_ns"] for artifact in wanted.values()), default=0)
    if any(held[name].stat().st_mtime_ns > newest for name in held.keys() - kept):
        return None
    shutil.rmtree(staging, ignore_errors=True)
    (staging / NAME).mkdir(parents=True)
    for name in kept:
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        _duplicate(held[name], staging / name)
    download = Download(staging, artifacts, None)
    transfer(download)
    if download.is_whole:
        if any(earlier.claims(held[name]) for name in held.keys() - kept):
            earlier.keep(present, NAME)
            download.displaced += len(held)
        elif present.exists():
            present.rename(staging / "replaced")
        (staging / NAME).rename(present)
    else:
        download.done.clear()
    shutil.rmtree(staging)
    return download


def _duplicate(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(source, target)
