"""Many files in one stream, on their way into a store that names each by its digest.

Each is a line with its digest and size, and then its bytes. With small files, tarfile is five times as slow.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Protocol

from .errors import WiretrainError
from .files import make_durable

BLOCK_BYTES = 1 << 20
HEADER = re.compile(rb"([0-9a-f]{64}) (\d+)\n")


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def readline(self, size: int, /) -> bytes: ...


def blocks(files: Iterable[tuple[str, IO[bytes]]]) -> Iterator[bytes]:
    """The bundle of these digests and open files, which it closes."""
    for digest, stream in files:
        with stream:
            size = os.fstat(stream.fileno()).st_size
            yield f"{digest} {size}\n".encode()
            yield from _read(stream, size)


def unpack(bundle: Readable, store: Path) -> set[str]:
    """Store each file durably. Return the digests whose content is something else, and is left out."""
    stored, wrong, partial = [], set(), store / "partial"
    try:
        while line := bundle.readline(100):
            if not (header := HEADER.fullmatch(line)):
                raise WiretrainError("a transfer is garbled. Run again.")
            name, digest = header[1].decode(), hashlib.sha256()
            with partial.open("wb") as target:
                os.fchmod(target.fileno(), 0o644)
                for block in _read(bundle, int(header[2])):
                    digest.update(block)
                    target.write(block)
            if digest.hexdigest() == name:
                stored.append(partial.replace(store / name))
            else:
                wrong.add(name)
    finally:
        partial.unlink(missing_ok=True)
        make_durable(stored)
    return wrong


def _read(stream: Readable, size: int) -> Iterator[bytes]:
    while size:
        if not (block := stream.read(min(size, BLOCK_BYTES))):
            raise WiretrainError("a transfer was cut short, or a file shrank meanwhile. Run again.")
        size -= len(block)
        yield block
