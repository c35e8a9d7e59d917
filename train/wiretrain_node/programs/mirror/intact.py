"""Tells whether a checkpoint file was written to its end, for the formats that show it."""

from __future__ import annotations

import json
import struct
import zipfile
from pathlib import Path

from .rules import SHARD

ZIP_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", SHARD, ".npz", ".zip")
ZIP_START, ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
ZIP_END_BYTES = 22
LONGEST_HEADER = 100 << 20


def is_whole(path: Path) -> bool:
    suffix, size = path.suffix.lower(), path.stat().st_size
    with path.open("rb") as stream:
        start = stream.read(8)
        if suffix == ".safetensors":
            try:
                (length,) = struct.unpack("<Q", start)
                header = json.loads(stream.read(min(length, LONGEST_HEADER)))
                ends = [tensor["data_offsets"][1] for key, tensor in header.items() if key != "__metadata__"]
                return bool(8 + length + max(ends, default=0) == size)
            except (struct.error, ValueError, LookupError, TypeError, AttributeError):
                return False
        if not start.startswith(ZIP_START):
            # A rank that has no part in a distributed checkpoint still leaves an empty shard.
            return (suffix, size) == (SHARD, 0) or not (
                suffix in ZIP_SUFFIXES and ZIP_START.startswith(start)
            )
        # A shard of torch.distributed.checkpoint is many archives in a row, so the last must end the file.
        stream.seek(max(0, size - ZIP_END_BYTES))
        if stream.read().startswith(ZIP_END):
            return True
    try:
        with zipfile.ZipFile(path) as archive:
            return bool(archive.comment)
    except zipfile.BadZipFile:
        return False
