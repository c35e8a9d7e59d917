"""Checkpoints for nodes that share no disk: each node saves alone, and the ranks agree when they load."""

from __future__ import annotations

import hashlib
import io
import logging
import math
import os
import pickle
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .world import gather, worlds_device

NAME = re.compile(r"step-(\d+)\.pt")
CHECKSUM_BYTES = 64
CHUNK_BYTES = 16 * 2**20  # All that a transfer takes of a GPU's memory.
NO_STEP = -1

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    step: int
    state: Any


class Checkpoints:
    """The last `keep` checkpoints of a run, in a folder on each node."""

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, keep: int = 3) -> None:
        if keep < 1:
            raise ValueError(f"keep is {keep}, and must be at least 1.")
        output = os.environ.get("WIRETRAIN_OUTPUT_DIR", "output")
        self.folder = Path(output, "checkpoints") if folder is None else Path(folder)
        self._keep = keep
        self._writes = int(os.environ.get("LOCAL_RANK", "0")) == 0

    def save(self, step: int, state: object) -> bool:
        """Call it on every rank; it waits for no other. Return whether this rank wrote the file."""
        if step < 0:
            raise ValueError(f"step is {step}, and must not be negative.")
        return self._writes and self._write(step, _encode(state))

    def load(self) -> Checkpoint | None:
        """Return the newest intact checkpoint of any node, on the CPU. Every rank must call it."""
        step, content = self._read_newest()
        if dist.is_available() and dist.is_initialized():
            step, content = self._agree(step, content)
        return None if step == NO_STEP else Checkpoint(step, _decode(content))

    def _agree(self, step: int, content: bytes) -> tuple[int, bytes]:
        mine = [step, len(content), *content[-CHECKSUM_BYTES:].ljust(CHECKSUM_BYTES)]
        offers = gather(mine)
        best = max(offers, key=lambda offer: offer[0])
        step, size = best[:2]
        if any(offer != best for offer in offers):
            content = _broadcast(content, size=size, source=offers.index(best))
            if self._writes and mine != best:
                self._write(step, content)
        return step, content

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.pt"

    def _files(self) -> list[tuple[int, Path]]:
        """Newest first."""
        matches = ((NAME.fullmatch(path.name), path) for path in self.folder.glob("step-*.pt"))
        return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)

    def _read_newest(self) -> tuple[int, bytes]:
        for step, path in self._files():
            try:
                content = path.read_bytes()
                if content[-CHECKSUM_BYTES:] == _checksum(memoryview(content)[:-CHECKSUM_BYTES]):
                    return step, content
                if self._writes:
                    log.warning("%s is damaged, and is skipped.", path)
                    path.replace(path.with_suffix(".damaged"))  # Or it would count among those kept.
            except OSError as error:
                if self._writes:
                    log.warning("%s is skipped: %s.", path, error.strerror)
        return NO_STEP, b""

    def _write(self, step: int, content: bytes) -> bool:
        # A name of its own, in case nodes do share the folder.
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for leftover in self.folder.glob("?" * len(partial.stem) + ".partial"):
                leftover.unlink(missing_ok=True)
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._path(step))
            _sync(self.folder)  # The new name must outlast a power cut before the old ones go.
        except OSError as error:
            with suppress(OSError):
                partial.unlink()
            log.warning(
                "Checkpoint %d was not saved in %s: %s. Earlier checkpoints are untouched.",
                *(step, self.folder, error.strerror),
            )
            return False
        for path in [path for other, path in self._files() if other <= step][self._keep :]:
            with suppress(OSError):
                path.unlink()
        return True


def _encode(state: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    # torch.load checks no CRC. A zip archive ends with the length of its comment, and a checksum
    # in that comment leaves a file that torch.load still reads.
    buffer.seek(-2, os.SEEK_END)
    buffer.write(CHECKSUM_BYTES.to_bytes(2, "little"))
    buffer.write(_checksum(buffer.getvalue()))
    content = buffer.getvalue()
    try:
        _decode(content)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise TypeError(
            f"The state holds {named[1] if named else 'an object'}, which torch.load(weights_only=True) "
            "refuses, so it could not be resumed. Save tensors, numbers, strings, lists and dicts, "
            "such as state_dict() and vars(args)."
        ) from error
    return content


def _decode(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def _checksum(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _broadcast(content: bytes, *, size: int, source: int) -> bytes:
    buffer = bytearray(content) if dist.get_rank() == source else bytearray(size)
    for chunk in torch.frombuffer(buffer, dtype=torch.uint8).chunk(math.ceil(size / CHUNK_BYTES)):
        carried = chunk.to(worlds_device())
        dist.broadcast(carried, source)
        chunk.copy_(carried)
    return bytes(buffer)
