"""A dataset on its way to the trainers. rsync carries it, from the controller and between nodes."""

import re
from typing import Optional, TypedDict

from .files import PARTIAL
from .published import PortForward

PORT = 873
# The daemon's modules. The first takes connections only through a port forward.
WRITABLE, READABLE = "upload", "datasets"
OPTIONS = (
    *("--recursive", "--links", "--perms", "--times", "--modify-window=-1", "--delete-before"),
    *(f"--partial-dir={PARTIAL}", "--no-inc-recursive", "--info=progress2,stats2", "--no-human-readable"),
)
OUTPUT_BYTES = 4096  # How much of the end of rsync's output is read.
SILENT_SECONDS = 900
SLOWEST_DISK = 20_000_000  # Bytes a second.


class Dataset(TypedDict):
    name: str
    folder: str  # On the controller.
    size: int
    files: int
    version: str  # Digest of the files' names, sizes and times.
    follows_links: bool
    quick: bool


class Room(TypedDict):
    """What a trainer has before a push."""

    held_bytes: int
    free_bytes: int
    port_forward: PortForward


class Transfer(TypedDict):
    progress: str
    sent_files: Optional[int]  # None until it has ended.
    deleted_files: int


def options(dataset: Dataset, *, checksum: bool) -> list[str]:
    """rsync is silent while it computes checksums, so its timeout then grows with the dataset."""
    seconds = SILENT_SECONDS + checksum * dataset["size"] // SLOWEST_DISK
    return [*OPTIONS, f"--timeout={seconds}", *["--checksum"] * checksum]


def transfer_in(output: str) -> Transfer:
    """The progress and the totals in what rsync has printed so far."""
    bars = re.findall(r"(\d+) +(\d+%) +(\S+/s) +([\d:]+)", output)
    sent = re.search(r"Number of regular files transferred: (\d+)", output)
    deleted = re.search(r"Number of deleted files: (\d+)", output)
    return Transfer(
        progress=f"{int(bars[-1][0]) / 1e6:,.0f} MB, {bars[-1][1]}, {bars[-1][2]}"
        if bars
        else "comparing files",
        sent_files=int(sent[1]) if sent else None,
        deleted_files=int(deleted[1]) if deleted else 0,
    )


def failure_in(output: str) -> str:
    said = [
        line for line in re.split(r"[\r\n]", output) if re.search("rsync|ssh|ERROR|[Ee]rror|referent", line)
    ]
    return "\n".join(["rsync failed, and the same command resumes the transfer.", *said[-8:]])
