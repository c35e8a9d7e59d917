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


class SourceFile(TypedDict):
    """One entry of a manifest: a file's digest, a link's target, or neither for a folder."""

    digest: Optional[str]
    link: Optional[str]
    mode: int


class Manifest(TypedDict):
    """The files of job_src. The digest of this document is part of a job's identity."""

    files: dict[str, SourceFile]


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
    job_name: str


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
    skipped_bytes: int  # Before `text`, for a reader who must keep up. Ansible reserves the key `skipped`.


class _ArtifactExtras(TypedDict, total=False):
    blob: str  # For a file of the checkpoint, its digest.
    in_checkpoint: bool  # The checkpoint has this same file.
    too_deep: bool  # A folder whose files have paths that no program can open.


class Artifact(_ArtifactExtras):
    # Under `output/`, `src/`, `logs/` or `checkpoint/`. It is percent-encoded, as a name need not be text.
    name: str
    regular: bool
    size: int
    mode: int
    mtime_ns: int
    inode: int


class Listing(TypedDict):
    files: list[Artifact]
    job: Optional[JobRecord]  # The last launch of this name.
    snapshot: Optional[list[int]]  # The id of the one that the checkpoint's files are from.


class Piece(TypedDict):
    artifact: Artifact
    offset: int
    length: int


class Packed(TypedDict):
    packed: list[bool]  # For each piece, whether its file was still the one that was listed.


MANIFEST = Format(Manifest, mode=0o644)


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
