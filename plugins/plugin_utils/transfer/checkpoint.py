"""Fetches a job's checkpoint so that results/JOB/checkpoint is always one whole state."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from ...module_utils.contract.jobs import term_of
from ...module_utils.contract.transfers import Artifacts, Listing, decode_name
from .download import Download, Earlier, is_copy

NAME = "checkpoint"


def rank(listing: Listing, host: str) -> list[int] | None:
    """Of this host's snapshot. An island's counts after the result's, and only without a success."""
    job, snapshot = listing["job"], listing["snapshot"]
    is_result = bool(job and job.get("result") == host)
    if not snapshot or (job and "lives" in job and job["state"] == "succeeded" and not is_result):
        return None
    return [snapshot[0], term_of(job), int(is_result), *snapshot[1:]]


def fetch(
    job_folder: Path,
    artifacts: Artifacts,
    earlier: Earlier,
    transfer: Callable[[Download], None],
    *,
    is_result: bool = False,
) -> Download | None:
    """Assemble the checkpoint in a staging folder, and swap it in only once it is whole.

    None if the controller has a newer one, as when this host dropped out of the job early. The island whose
    weights are the job's result (`is_result`) replaces even that.
    """
    present, staging = job_folder / NAME, job_folder / ".fetching"
    wanted = {decode_name(name): artifact for name, artifact in artifacts.items() if artifact["digest"]}
    held = {str(path.relative_to(job_folder)): path for path in present.rglob("*") if not path.is_dir()}
    kept = {name for name in held.keys() & wanted.keys() if is_copy(held[name].stat(), wanted[name])}
    if kept == held.keys() == wanted.keys():
        return Download(job_folder, artifacts, None)
    newest = max((artifact["stamp"][1] for artifact in wanted.values()), default=0)
    if not is_result and any(held[name].stat().st_mtime_ns > newest for name in held.keys() - kept):
        return None
    shutil.rmtree(staging, ignore_errors=True)
    (staging / NAME).mkdir(parents=True)
    for name in kept:
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        _duplicate(held[name], staging / name)
    download = Download(staging, artifacts, None)
    transfer(download)
    if download.is_whole:
        if any(earlier.is_from_other_launch(held[name]) for name in held.keys() - kept):
            earlier.keep(present, NAME)
            download.earlier_folders.add(earlier.folder)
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
