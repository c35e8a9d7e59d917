"""The tensors that a worker offers other islands as blobs, and the download of theirs."""

from __future__ import annotations

import ctypes
import io
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

import torch
from torch import Tensor

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.bundles import BLOB_HEADER
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Refused

from ...transport import blobs, calls
from ...transport.dial import local_address

BLOCK_BYTES = 1 << 18
Getter = Callable[[Sequence[str]], list[Tensor]]  # The bytes of the blobs with these names.


class TensorStore:
    def __init__(self, routes: calls.Routes, rank: int, workers: int, timeout: float) -> None:
        """`routes` are for the island's own workers. Other islands ask local rank 0, which relays."""
        self._published: dict[object, Mapping[str, Callable[[], Tensor]]] = {}
        self._workers, self._timeout = workers, timeout
        blobs.add_route(routes, self._open)
        if rank == 0:
            blobs.add_route(outward := calls.Routes(), self._open_any)
            calls.Server(outward, local_address("tensors"))

    def publish(self, slot: object, tensors: Mapping[str, Callable[[], Tensor]]) -> None:
        """In place of the last in this slot."""
        self._published = {**self._published, slot: tensors}

    def download(self, address: str, receive: Callable[[Getter], dict[Any, Tensor]]) -> Download:
        return Download(address, receive, self._timeout)

    def _open(self, name: str) -> IO[bytes]:
        for tensors in self._published.values():
            if name in tensors:
                return io.BytesIO(memory_of(tensors[name]().cpu().contiguous()))
        raise FileNotFoundError(name)

    def _open_any(self, name: str) -> IO[bytes]:
        for rank in range(1, self._workers):
            with blobs.fetch(str(rank), "share", [name], timeout=self._timeout) as bundle:
                if bundle.readline():
                    return io.BytesIO(bundle.read())
        return self._open(name)


class Download:
    """From one island, on a thread of its own, so that a silent island holds up no other."""

    def __init__(self, address: str, receive: Callable[[Getter], dict[Any, Tensor]], timeout: float) -> None:
        self.result: dict[Any, Tensor] | None = None
        self._address, self._timeout, self._is_cancelled = address, timeout, False
        self._thread = threading.Thread(target=self._run, args=(receive,), name="islands", daemon=True)
        self._thread.start()

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)

    def cancel(self) -> None:
        self._is_cancelled = True

    def _run(self, receive: Callable[[Getter], dict[Any, Tensor]]) -> None:
        with suppress(OSError, Refused):
            self.result = receive(self._get)

    def _get(self, names: Sequence[str]) -> list[Tensor]:
        with blobs.fetch(self._address, "tensors", list(names), timeout=self._timeout) as bundle:
            return [self._read(bundle, name) for name in names]

    def _read(self, bundle: Any, name: str) -> Tensor:
        header = BLOB_HEADER.fullmatch(bundle.readline(200))
        if self._is_cancelled or not header or header[1].decode() != name:
            raise ConnectionError(f"{self._address} no longer has {name}")
        is_pinned = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        tensor = torch.empty(int(header[2]), dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        left = memory_of(tensor)
        while left:
            if self._is_cancelled or not (count := bundle.readinto(left[:BLOCK_BYTES])):
                raise ConnectionError(f"{name} was cut short")
            left = left[count:]
        return tensor


def bytes_in(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def memory_of(tensor: Tensor) -> memoryview:
    """torch gives up a tensor's bytes only through numpy, which an image may lack."""
    memory = (ctypes.c_char * (tensor.numel() * tensor.element_size())).from_address(tensor.data_ptr())
    memory.tensor = tensor  # type: ignore[attr-defined]  # The view keeps it alive.
    return memoryview(memory).cast("B")
