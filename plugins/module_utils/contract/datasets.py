"""A dataset on its way to the trainers. rsync carries it, from the controller and between nodes."""

import os
import re
import stat
from typing import Optional, TypedDict

from .files import PARTIAL
from .nodes import PortForward
from .snapshots import Stamps

PORT = 873
UNFINISHED = ".partial"  # Ends the name of a version's folder until it is whole.
# The daemon's modules. The first takes connections only through a port forward.
WRITABLE, READABLE = "upload", "datasets"
OPTIONS = (
    *("--recursive", "--links", "--perms", "--times", "--modify-window=-1", "--delete-before"),
    *(f"--partial-dir={PARTIAL}", "--no-inc-recursive", "--info=progress2,stats2", "--no-human-readable"),
)
OUTPUT_BYTES = 4096  # How much of the end of rsync's output is read.
MOST_BASES = 20  # rsync takes no more.
SILENT_SECONDS = 900
SLOWEST_DISK = 20_000_000  # Bytes a second.


class Push(TypedDict):
    source: Optional[str]  # `machine:folder`. None: release 0.4.0 has pushed it, and did not record that.
    number: int  # Rises with each push of the name.


class Stored(TypedDict):
    """What a host has of one dataset."""

    current: Optional[str]  # The version that its last finished push has brought.
    versions: dict[str, Push]  # All that are whole.


class Dataset(TypedDict):
    name: str
    folder: str  # On the controller.
    source: str  # The same as `machine:path`.
    number: int
    size: int
    files: int
    version: str
    quick: bool
    replaces: bool  # It may take the place of one from another source.


class Inventory(TypedDict):
    """What a trainer has of a dataset's name before a push."""

    files: Stamps  # Of its current version, with what jobs have added.
    staged_bytes: int  # That an interrupted push has brought.
    free_bytes: int


class Staging(TypedDict):
    port_forward: PortForward
    bases: list[str]  # The folders, beside the new version's or that itself, in which files may lie already.


class Transfer(TypedDict):
    progress: str
    sent_files: Optional[int]  # None until it has ended.


def stamp_of(info: os.stat_result) -> list[int]:
    """A link counts only with its name."""
    return [info.st_size, info.st_mtime_ns] if stat.S_ISREG(info.st_mode) else [0, 0]


def foreign_source(stored: Stored, source: str) -> Optional[str]:
    """Where a host's dataset has come from, if not from this source."""
    others = (push["source"] for push in stored["versions"].values() if push["source"] != source)
    current = stored["versions"].get(stored["current"] or "")
    if current and current["source"] == source:
        return None
    return next((other or "a folder that an earlier release did not record" for other in others), None)


def options(dataset: Dataset, bases: list[str]) -> list[str]:
    """rsync is silent while it computes checksums, so its timeout then grows with the dataset."""
    checksum = bool(bases) and not dataset["quick"]
    seconds = SILENT_SECONDS + checksum * dataset["size"] // SLOWEST_DISK
    others = [base for base in bases if base != f"{dataset['version']}{UNFINISHED}"][:MOST_BASES]
    links = [f"--link-dest=../{base}" for base in others]
    return [*OPTIONS, f"--timeout={seconds}", *["--checksum"] * checksum, *links]


def transfer_in(output: str) -> Transfer:
    """The progress and the totals in what rsync has printed so far."""
    bars = re.findall(r"(\d+) +(\d+%) +(\S+/s) +([\d:]+)", output)
    sent = re.search(r"Number of regular files transferred: (\d+)", output)
    return Transfer(
        progress=f"{int(bars[-1][0]) / 1e6:,.0f} MB, {bars[-1][1]}, {bars[-1][2]}"
        if bars
        else "comparing files",
        sent_files=int(sent[1]) if sent else None,
    )


def failure_in(output: str) -> str:
    said = [
        line for line in re.split(r"[\r\n]", output) if re.search("rsync|ssh|ERROR|[Ee]rror|referent", line)
    ]
    return "\n".join(["rsync failed, and the same command resumes the transfer.", *said[-8:]])
