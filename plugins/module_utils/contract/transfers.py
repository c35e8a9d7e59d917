"""A job's files on their way to a host, and its log and output on their way back."""

import os
from typing import Optional, TypedDict
from urllib.parse import quote_from_bytes, unquote_to_bytes

from .documents import Format
from .jobs import JobRecord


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


class Artifact(TypedDict):
    name: str  # `output/...`, `src/...` or `logs/...`; percent-encoded, as a file's name need not be text.
    regular: bool
    size: int
    mode: int
    mtime_ns: int
    inode: int


class Listing(TypedDict):
    files: list[Artifact]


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
