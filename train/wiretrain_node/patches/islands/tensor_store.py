"""Tensors that an island offers in a TCPStore of its own, and their download by the others."""

from __future__ import annotations

import ctypes
import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta

import torch
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

PORT = 29403
PIECE, MOST_PIECES = 1 << 15, 512
# A request asks for what the link carries in this time. So its queue stays short, and heartbeats get through.
REQUEST_SECONDS = 0.25


class Shelf:
    def __init__(self, address: str, patience: float) -> None:
        self._patience = patience
        self._store = TCPStore(address, PORT, is_master=True, wait_for_workers=False)
        self._keys: dict[str, list[str]] = {}
        self._links: dict[str, Link] = {}
        self.downloads: list[Download] = []  # That may still be inside a call to torch.

    def put(self, place: str, name: str, tensor: Tensor) -> None:
        """In place of what this `place` has held."""
        self.clear(place)
        pieces = _pieces(name, tensor)
        self._keys[place] = list(pieces)
        for key, span in pieces.items():
            self._store.set(key, ctypes.string_at(*span))  # type: ignore[arg-type]
        self._store.check([key])  # A set is not answered.

    def clear(self, place: str) -> None:
        for key in self._keys.pop(place, []):
            self._store.delete_key(key)

    def fetch(
        self, addresses: Mapping[str, str], name: str, like: Tensor, is_wanted: Callable[[str], bool]
    ) -> dict[str, Tensor]:
        """By host, from those that give it. A store's call cannot be cut short, so each has a thread."""
        downloads = {
            host: Download(self._links.pop(address, Link(address, self._patience)), name, like)
            for host, address in addresses.items()
        }
        self.downloads = [*(each for each in self.downloads if each.is_alive()), *downloads.values()]
        for download in downloads.values():
            download.start()
        for host, download in downloads.items():
            while download.is_alive() and is_wanted(host) and download.silence() < self._patience:
                download.join(0.05)
            download.is_wanted = False
        whole = {host: download for host, download in downloads.items() if download.is_whole}
        self._links.update({addresses[host]: download.link for host, download in whole.items()})
        return {host: download.tensor for host, download in whole.items()}


class Link:
    def __init__(self, address: str, patience: float) -> None:
        self.pieces, self._quickest = 1, math.inf
        self._address, self._timeout = address, timedelta(seconds=patience)
        self._store: TCPStore | None = None

    def get(self, keys: list[str]) -> list[bytes]:
        if self._store:
            with suppress(RuntimeError):  # That island has started again since.
                return self._timed(self._store, keys)
        self._store = TCPStore(self._address, PORT, timeout=self._timeout, wait_for_workers=False)
        return self._timed(self._store, keys)

    def _timed(self, store: TCPStore, keys: list[str]) -> list[bytes]:
        began = time.monotonic()
        values: list[bytes] = store.multi_get(keys)
        seconds = time.monotonic() - began
        self._quickest = min(self._quickest, seconds)  # Which is what the round trips take.
        if len(keys) == self.pieces:
            fitting = int(len(keys) * (REQUEST_SECONDS + 2 * self._quickest) / seconds)
            self.pieces = max(1, min(MOST_PIECES, 4 * len(keys), fitting))
        return values


class Download(threading.Thread):
    def __init__(self, link: Link, name: str, like: Tensor) -> None:
        super().__init__(name="islands", daemon=True)
        self.link, self.tensor = link, torch.empty_like(like)
        self.is_wanted, self.is_whole = True, False
        self._pieces, self._heard_at = _pieces(name, self.tensor), time.monotonic()

    def silence(self) -> float:
        return time.monotonic() - self._heard_at

    def run(self) -> None:
        keys, done = list(self._pieces), 0
        with suppress(RuntimeError):
            while done < len(keys) and self.is_wanted:
                asked = keys[done : done + self.link.pieces]
                for key, value in zip(asked, self.link.get(asked)):
                    start, size = self._pieces[key]
                    if len(value) != size:
                        return
                    ctypes.memmove(start, value, size)
                done, self._heard_at = done + len(asked), time.monotonic()
        self.is_whole = done == len(keys)


def _pieces(name: str, tensor: Tensor) -> dict[str, tuple[int, int]]:
    """Where each lies in memory. A tensor gives up its bytes only through numpy, which an image may lack."""
    start, size = tensor.data_ptr(), tensor.numel() * tensor.element_size()
    return {f"{name}/{at}": (start + at, min(PIECE, size - at)) for at in range(0, size, PIECE)}
