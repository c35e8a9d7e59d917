"""The tensors that an island offers the others as blobs, and their download."""

from __future__ import annotations

import ctypes
import io
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from torch import Tensor

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import digest_of
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Refused

from ...transport import blobs, calls
from ...transport.dial import local_address
from .replica import Download

BLOCK_BYTES = 1 << 18


class TensorStore:
    """A blob is named for its kind and its round, which is never used twice. That spares hashing it."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._published: dict[str, dict[str, bytes]] = {}  # One of each kind.
        blobs.add_route(routes := calls.Routes(), self._open)
        calls.Server(routes, local_address("tensors"))

    def publish(self, kind: str, round_id: str, tensor: Tensor | None) -> None:
        blob = {} if tensor is None else {digest_of([kind, round_id]): bytes(_memory_of(tensor))}
        self._published = {**self._published, kind: blob}

    def fetch(
        self, download: Download, blank: Callable[[], Tensor], is_wanted: Callable[[Download, str], bool]
    ) -> dict[str, Tensor]:
        """By host, from those that give it. All are asked at once, so that a silent one holds up no other."""
        name, tensors = (
            digest_of([download.kind, download.round_id]),
            {h: blank() for h in download.addresses},
        )
        whole: set[str] = set()

        def receive(host: str, memory: memoryview) -> None:
            address, size = download.addresses[host], len(memory)
            with (
                suppress(OSError, Refused),
                blobs.fetch(address, "tensors", [name], timeout=self._timeout) as bundle,
            ):
                if bundle.readline() == f"{name} {size}\n".encode():
                    done = 0
                    while is_wanted(download, host) and (block := bundle.read(min(BLOCK_BYTES, size - done))):
                        memory[done : done + len(block)] = block
                        done += len(block)
                    whole.update([host] if done == size else [])

        threads = {
            host: threading.Thread(
                target=receive, args=(host, _memory_of(tensor)), name="islands", daemon=True
            )
            for host, tensor in tensors.items()
        }
        for thread in threads.values():
            thread.start()
        for host, thread in threads.items():
            while thread.is_alive() and is_wanted(download, host):
                thread.join(0.05)
        return {host: tensor for host, tensor in tensors.items() if host in whole}

    def _open(self, name: str) -> IO[bytes]:
        for blob in self._published.values():
            if name in blob:
                return io.BytesIO(blob[name])
        raise FileNotFoundError(name)


def _memory_of(tensor: Tensor) -> memoryview:
    """torch gives up a tensor's bytes only through numpy, which an image may lack."""
    memory = (ctypes.c_char * (tensor.numel() * tensor.element_size())).from_address(tensor.data_ptr())
    memory.tensor = tensor  # type: ignore[attr-defined]  # The view keeps it alive.
    return memoryview(memory).cast("B")
