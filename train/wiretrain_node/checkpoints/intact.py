"""Tells whether a checkpoint file was written to its end, for the formats that show it."""

from __future__ import annotations

import json
import struct
import zipfile
from pathlib import Path
from typing import IO

from .layouts import SHARD, SHARDS_INDEX, TRAINER_STATE

ZIP_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", SHARD, ".npz", ".zip")
# An empty file of any other kind may be meant so, like the shard of a rank that has nothing to save.
NEVER_EMPTY = (".pt", ".pth", ".ckpt", ".npz", ".zip", ".safetensors")
PICKLE_START, PICKLE_END = b"\x80", b"."
ZIP_START, ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
ZIP_END_BYTES = 22
LONGEST_HEADER = 100 << 20


def is_whole(path: Path) -> bool:
    suffix, size = path.suffix.lower(), path.stat().st_size
    if not size:
        return suffix not in NEVER_EMPTY
    with path.open("rb") as stream:
        start = stream.read(len(ZIP_START))
        stream.seek(0)
        if suffix == ".safetensors":
            return _holds_its_tensors(stream, size)
        if start == ZIP_START:
            return _ends_as_zip(stream, size)
        if path.name == SHARDS_INDEX and start.startswith(PICKLE_START):
            stream.seek(size - 1)
            return stream.read() == PICKLE_END
        if path.name == TRAINER_STATE:
            return _is_json(stream)
    return not (suffix in ZIP_SUFFIXES and ZIP_START.startswith(start))


def _holds_its_tensors(stream: IO[bytes], size: int) -> bool:
    try:
        (length,) = struct.unpack("<Q", stream.read(8))
        header = json.loads(stream.read(min(length, LONGEST_HEADER)))
        ends = [tensor["data_offsets"][1] for key, tensor in header.items() if key != "__metadata__"]
        return bool(8 + length + max(ends, default=0) == size)
    except (struct.error, ValueError, LookupError, TypeError, AttributeError):
        return False


def _ends_as_zip(stream: IO[bytes], size: int) -> bool:
    """A shard of torch.distributed.checkpoint is many archives in a row, so the last must end the file."""
    stream.seek(max(0, size - ZIP_END_BYTES))
    if stream.read().startswith(ZIP_END):
        return True
    try:
        with zipfile.ZipFile(stream) as archive:
            return bool(archive.comment)
    except zipfile.BadZipFile:
        return False


def _is_json(stream: IO[bytes]) -> bool:
    try:
        json.load(stream)
    except ValueError:
        return False
    return True
