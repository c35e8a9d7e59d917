"""Tells whether a checkpoint file was written to its end, for the formats that show it."""

from __future__ import annotations

import json
import os
import re
import struct
import zipfile
from pathlib import Path
from typing import IO

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import File

from .layouts import SHARD

ZIP_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", SHARD, ".npz", ".zip")
# An empty file of any other kind may be meant so, like the shard of a rank that has nothing to save.
NEVER_EMPTY = (".pt", ".pth", ".ckpt", ".npz", ".zip", ".safetensors", ".pkl")
PICKLE_START, PICKLE_END = re.compile(rb"\x80([\x02-\x05]|$)"), b"."
ZIP_START, ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
ZIP_END_BYTES = 22
HELPERS_END = re.compile(re.escape(ZIP_END) + rb".{16}\x40\x00[0-9a-f]{64}", re.S)  # Its checksum.
LONGEST_HEADER, LARGEST_JSON = 100 << 20, 4 << 20


def judged(entry: File, name: str, blob: Path) -> File:
    with blob.open("rb") as stream:
        if (verdict := is_whole(name, stream)) is not None:
            entry["is_broken"] = not verdict
        stream.seek(max(0, entry["stamp"][0] - ZIP_END_BYTES - 64))
        return {**entry, "stands_alone": True} if HELPERS_END.fullmatch(stream.read()) else entry


def is_whole(name: str, stream: IO[bytes]) -> bool | None:
    """None if its format does not show that."""
    suffix, start, size = Path(name).suffix.lower(), stream.read(len(ZIP_START)), stream.seek(0, os.SEEK_END)
    stream.seek(0)
    if suffix == ".json" and size <= LARGEST_JSON:
        return _is_json(stream)
    if not size:
        return False if suffix in NEVER_EMPTY else None
    if suffix == ".safetensors":
        return _holds_its_tensors(stream, size)
    if start == ZIP_START:
        return _ends_as_zip(stream, size)
    if PICKLE_START.match(start) and suffix not in ZIP_SUFFIXES:  # torch's old format has data after it.
        stream.seek(size - 1)
        return stream.read() == PICKLE_END
    return False if suffix in ZIP_SUFFIXES and ZIP_START.startswith(start) else None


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
    """Or lines of it."""
    try:
        json.load(stream)
    except json.JSONDecodeError as error:
        return error.msg == "Extra data"
    except ValueError:
        return False
    return True
