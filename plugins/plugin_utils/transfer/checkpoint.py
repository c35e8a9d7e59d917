"""Fetches a job's checkpoint so that results/JOB/checkpoint is always one whole state."""

import os
import posixpath
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from ...module_utils.contract.documents import Format
from ...module_utils.contract.files import walk
from ...module_utils.contract.jobs import term_of
from ...module_utils.contract.snapshots import Stamps
from ...module_utils.contract.transfers import Artifacts, Listing, decode_name
from .download import Download, Earlier, is_copy

NAME, CONTENTS_FILE = "checkpoint", ".checkpoint.json"


class Contents(TypedDict):
    """What fetches have put into the folder. Anything else there is the user's."""

    files: Stamps


CONTENTS = Format(Contents, mode=0o644)


def is_result(listing: Listing, host: str) -> bool:
    """Whether the listed checkpoint is that of the island whose weights are the job's result."""
    return bool(listing["job"] and listing["job"].get("result") == listing.get("island", host))


def rank(listing: Listing, host: str) -> list[int] | None:
    """Of this host's snapshot. An island's counts after the result's, and only without a success."""
    job, snapshot, is_best = listing["job"], listing["snapshot"], is_result(listing, host)
    if not snapshot or (job and "lives" in job and job["state"] == "succeeded" and not is_best):
        return None
    return [snapshot[0], term_of(job), int(is_best), *snapshot[1:]]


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
    wanted = {decode_name(name): artifact for name, artifact in artifacts.items()}
    links = {name: link for name, each in wanted.items() if (link := each["link"]) is not None}
    leading_out = {name for name, link in links.items() if not _stays_inside(name, link, links)}
    wanted = {name: artifact for name, artifact in wanted.items() if name not in leading_out}
    files = {
        name: each for name, each in artifacts.items() if each["digest"] or decode_name(name) in leading_out
    }
    held = {f"{NAME}/{name}": info for name, info in walk(present)}
    fetched = _fetched(job_folder, held, wanted)
    kept = {
        name
        for name in held.keys() & wanted.keys()
        if (
            _link_at(job_folder / name) == links[name] if name in links else is_copy(held[name], wanted[name])
        )
    }
    if kept == wanted.keys() >= fetched:
        return Download(job_folder, files, None)
    newest = max((artifact["stamp"][1] for artifact in wanted.values()), default=0)
    if not is_result and any(held[name].st_mtime_ns > newest for name in fetched - kept - links.keys()):
        return None
    shutil.rmtree(staging, ignore_errors=True)
    (staging / NAME).mkdir(parents=True)
    for name in kept - links.keys():
        _duplicate(job_folder / name, staging / name)
    download = Download(staging, files, None)
    transfer(download)
    if download.is_whole:
        for name in wanted.keys() & links.keys():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).symlink_to(links[name])
            os.utime(staging / name, ns=(wanted[name]["stamp"][1],) * 2, follow_symlinks=False)
        contents = Contents(files={name: _stamp(info) for name, info in walk(staging / NAME)})
        displaced = [n for n in held.keys() - fetched - kept if not _carry_over(job_folder, staging, n)]
        if displaced or any(earlier.is_from_other_launch(job_folder / name) for name in fetched - kept):
            earlier.keep(present, NAME)
            download.earlier_folders.add(earlier.folder)
        elif present.exists():
            present.rename(staging / "replaced")
        (staging / NAME).rename(present)
        CONTENTS.at(job_folder / CONTENTS_FILE).write(contents)
    else:
        download.done.clear()
    shutil.rmtree(staging)
    return download


def _fetched(job_folder: Path, held: dict[str, os.stat_result], wanted: Artifacts) -> set[str]:
    """Release 0.4.0 did not record them, so there they are those that are named like the checkpoint's."""
    if contents := CONTENTS.at(job_folder / CONTENTS_FILE).salvage():
        return {n for n, info in held.items() if contents["files"].get(n.partition("/")[2]) == _stamp(info)}
    patterns = {re.sub(r"\d+", "#", name) for name in wanted}
    return {name for name in held if re.sub(r"\d+", "#", name) in patterns}


def _carry_over(job_folder: Path, staging: Path, name: str) -> bool:
    """A file of the user's stays where it is, unless the checkpoint needs that place."""
    target = staging / name
    if os.path.lexists(target) or any(
        each.is_symlink() or each.is_file() for each in target.parents if staging in each.parents
    ):
        return False
    _duplicate(job_folder / name, target)
    return True


def _stays_inside(name: str, link: str, links: dict[str, str]) -> bool:
    """The job controls these names, so none may make a fetch write, or a reader look, outside the folder."""
    target = posixpath.normpath(posixpath.join(posixpath.dirname(name), link))
    is_plain = posixpath.normpath(name) == name and posixpath.normpath(link) == link.rstrip("/")
    is_under_link = any(str(parent) in links for parent in Path(name).parents)
    return (
        is_plain and not is_under_link and all(f"{each}/".startswith(f"{NAME}/") for each in (name, target))
    )


def _link_at(path: Path) -> str | None:
    return os.readlink(path) if path.is_symlink() else None


def _stamp(info: os.stat_result) -> list[int]:
    return [info.st_size, info.st_mtime_ns]


def _duplicate(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(source, target, follow_symlinks=False)
