"""The one way in which a job's bytes pass between nodes: by name, in a bundle.

A supervisor serves the files of snapshots from its disk, and an island serves its tensors from memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import bundles
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    BLOBS,
    Blobs,
    Service,
    line_of,
)

from . import calls
from .dial import Stream


def add_route(routes: calls.Routes, open_blob: Callable[[str], IO[bytes]]) -> None:
    """A blob for which `open_blob` raises FileNotFoundError is left out."""

    def found(digests: list[str]) -> Iterator[tuple[str, IO[bytes]]]:
        for digest in digests:
            with suppress(FileNotFoundError):
                yield digest, open_blob(digest)

    def send(request: Blobs, stream: Stream) -> None:
        stream.socket.settimeout(None)  # The caller decides how slow is too slow.
        with stream.socket.makefile("wb") as target:
            target.write(line_of({}))
            target.writelines(bundles.blocks(found(request["digests"])))

    routes.add_stream(BLOBS, send)


@contextmanager
def fetch(peer: str, service: Service, digests: list[str], *, timeout: float | None) -> Iterator[IO[bytes]]:
    """The bundle of those of these blobs that the peer has. `timeout` is for a silence, not for the whole."""
    with calls.begin(
        peer, replace(BLOBS, service=service), Blobs(digests=digests), timeout=timeout
    ) as stream:
        BLOBS.read_answer(stream.reader)
        yield stream.reader
