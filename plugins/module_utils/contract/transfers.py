"""A job's files on their way to a host, and its log and output on their way back."""

import base64
import json
import os
import zlib
from collections.abc import Mapping
from typing import Optional, TypedDict
from urllib.parse import quote_from_bytes, unquote_to_bytes

from .documents import Format
from .jobs import JobRecord
from .schema import parse

NAMED_FILES = 5  # Of results that have not been fetched.


class Entry(TypedDict):
    """One name in a manifest: a file's digest, a link's target, or neither for a folder.

    The manifests of a snapshot and of a fetch have the same entries, with more keys.
    """

    digest: Optional[str]
    link: Optional[str]
    mode: int


class Manifest(TypedDict):
    """The files of job_src. The digest of this document is part of a job's identity."""

    files: dict[str, Entry]


class Code(TypedDict):
    """A scanned job_src on the controller."""

    root: str
    code: str  # Digest of the manifest.
    size: int
    command: list[str]
    commit: Optional[str]
    left_out: list[str]  # A folder's name ends with a slash.
    warnings: list[str]


class Seed(TypedDict):
    """job_resume_from, on the controller."""

    path: str
    checkpoint_dir: str
    launch: str


class Staged(TypedDict):
    missing: list[str]  # Digests of the files that the host lacks.


class Watch(TypedDict):
    """Where a host keeps a job."""

    data_dir: str
    job_name: str


class Tail(TypedDict):
    job: Optional[JobRecord]
    text: str
    cursor: list[int]  # Segment and offset.
    more: bool
    bars: dict[str, str]  # By source.
    skipped_bytes: int  # Of log that was passed over before `text`. Ansible reserves the key `skipped`.


class _ArtifactExtras(Entry, total=False):
    inode: int  # Of a regular file that has no digest, as it is not in a snapshot.
    in_checkpoint: bool  # The checkpoint has this same file.
    too_deep: bool  # A folder whose files have paths that no program can open.


class Artifact(_ArtifactExtras):
    stamp: list[int]  # Its size, and its modification time in nanoseconds.


# Each name begins with `output/`, `src/`, `logs/`, `earlier/` or `checkpoint/`.
# It is percent-encoded, as a file's name need not be text.
Artifacts = dict[str, Artifact]


class Receipt(TypedDict):
    """Says that a folder has fetched a run after the end of a launch."""

    launch: str
    listed_at: float  # Files that were written later were not part of it.
    left: list[str]  # The first few of the job's files that have stayed on the host.


class Receipts(TypedDict):
    folders: dict[str, Receipt]


class _ListingExtras(TypedDict, total=False):
    island: str  # Whose checkpoint it is, if it is a copy of another's.


class Listing(_ListingExtras):
    files: Artifacts
    checkpoint: Artifacts
    snapshot: Optional[list[int]]  # The id of the one that the checkpoint's files are from.
    job: Optional[JobRecord]  # The run's last launch.
    listed_at: float  # By the host's clock.
    receipts: dict[str, Receipt]


class Packed(TypedDict):
    size: int
    stale: list[str]  # Left out of the pack, as they have changed since they were listed.


MANIFEST = Format(Manifest, mode=0o644)
RECEIPTS = Format(Receipts, mode=0o644)


def encode_name(name: str) -> str:
    return quote_from_bytes(os.fsencode(name))


def decode_name(name: str) -> str:
    return os.fsdecode(unquote_to_bytes(name))


class Packing(TypedDict):
    packed: str


def pack_json(value: object) -> str:
    """Ansible takes long over each item of a module's arguments and result, so long lists go as one text."""
    return base64.b64encode(zlib.compress(json.dumps(value).encode(), 1)).decode()


def unpack_json(text: str) -> Mapping[str, object]:
    return parse(dict, zlib.decompress(base64.b64decode(text)))


class Turn(TypedDict):
    detail: Optional[str]  # What a queued launch waits for. None once it has left the queue.
