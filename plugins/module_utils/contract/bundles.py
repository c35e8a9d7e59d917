"""The one stream in which files travel: to a host, back to the controller, and between nodes.

A file is a line with its name and size, and then its bytes. A blob's name is its digest. With small files,
tarfile is five times as slow.

Ansible carries only files, not streams. For it a bundle is cut into packs of bounded size, each of which is
a bundle itself. A larger file spans several packs, and its lines also give each piece's offset and length.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple, Optional, Protocol

from .errors import WiretrainError
from .files import BLOCK_BYTES, file_digest, make_durable

PACK_BYTES = 256 << 20  # The temporary room that a transfer needs at each end.
PACK_PIECES = 50_000
BLOB_HEADER = re.compile(rb"([0-9a-f]{64}) (\d+)(?: (\d+) (\d+))?\n")


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def readline(self, size: int, /) -> bytes: ...


class Piece(NamedTuple):
    name: str
    size: int  # Of the whole file.
    offset: int
    length: int

    @property
    def header(self) -> bytes:
        part = "" if self.length == self.size else f" {self.offset} {self.length}"
        return f"{self.name} {self.size}{part}\n".encode()

    @property
    def is_last(self) -> bool:
        return self.offset + self.length == self.size


def packs(sizes: Mapping[str, int]) -> Iterator[list[Piece]]:
    """Share these files out among packs. No pack has two pieces of one file."""
    pack: list[Piece] = []
    room = PACK_BYTES
    for name, size in sizes.items():
        for offset in range(0, size or 1, PACK_BYTES):
            length = min(PACK_BYTES, size - offset)
            if length > room or len(pack) == PACK_PIECES:
                yield pack
                pack, room = [], PACK_BYTES
            pack.append(Piece(name, size, offset, length))
            room -= length
    if pack:
        yield pack


def blocks(files: Iterable[tuple[str, IO[bytes]]]) -> Iterator[bytes]:
    """The bundle of these digests and open files, which it closes."""
    for digest, stream in files:
        with stream:
            size = stream.seek(0, os.SEEK_END)
            stream.seek(0)
            yield from send(Piece(digest, size, 0, size), stream)


def in_packs(blobs: Mapping[str, Path]) -> Iterator[Iterator[bytes]]:
    """The bundle of these digests and files, as the blocks of each pack."""

    def blocks_of(pack: list[Piece]) -> Iterator[bytes]:
        for piece in pack:
            with blobs[piece.name].open("rb", buffering=0) as stream:
                yield from send(piece, stream)

    return map(blocks_of, packs({digest: path.stat().st_size for digest, path in blobs.items()}))


def send(piece: Piece, file: IO[bytes]) -> Iterator[bytes]:
    yield piece.header
    if piece.offset:
        file.seek(piece.offset)
    yield from _read(file, piece.length)


def receive(piece: Piece, source: Readable, partial: Path, digest: Optional[str]) -> bool:
    """Add the piece's bytes to `partial`. False if that completes a file whose digest is not `digest`."""
    is_whole, seen = piece.length == piece.size, hashlib.sha256()
    with partial.open("ab" if piece.offset else "wb") as target:
        for block in _read(source, piece.length):
            target.write(block)
            if digest and is_whole:
                seen.update(block)
    return not (digest and piece.is_last) or digest == (
        seen.hexdigest() if is_whole else file_digest(partial)
    )


def unpack(bundle: Readable, store: Path) -> set[str]:
    """Store each blob durably. Return the digests whose content is something else, and is left out."""
    stored, wrong = [], set()
    try:
        while line := bundle.readline(200):
            if not (header := BLOB_HEADER.fullmatch(line)):
                raise WiretrainError("a transfer is garbled. Run again.")
            piece = Piece(
                header[1].decode(), int(header[2]), int(header[3] or 0), int(header[4] or header[2])
            )
            partial, is_sound = store / f"{piece.name}.partial", False
            try:
                is_sound = receive(piece, bundle, partial, piece.name)
            finally:
                if not is_sound:
                    wrong.add(piece.name)
                    partial.unlink(missing_ok=True)
            if is_sound and piece.is_last:
                partial.chmod(0o644)
                stored.append(partial.replace(store / piece.name))
    finally:
        make_durable(stored)
    return wrong


def _read(stream: Readable, size: int) -> Iterator[bytes]:
    while size:
        if not (block := stream.read(min(size, BLOCK_BYTES))):
            raise WiretrainError("a transfer was cut short, or a file shrank meanwhile. Run again.")
        size -= len(block)
        yield block
