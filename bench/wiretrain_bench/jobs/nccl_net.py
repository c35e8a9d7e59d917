"""NCCL's own socket transport on host memory, with no GPU. For NCCL 2.29 on x86_64.

The library does not export it, so the caller gives the offsets of some symbols. One function is replaced:
cudaGetDevice, which the transport calls only to note the device.
"""

from __future__ import annotations

import ctypes
import mmap
import socket
from collections.abc import Mapping
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

# The first members of ncclNet_v11_t.
TABLE = (
    *("name", "init", "devices", "getProperties", "listen", "connect", "accept", "regMr", "regMrDmaBuf"),
    *("deregMr", "isend", "irecv", "iflush", "test"),
)
RETURN_DEVICE_0 = bytes.fromhex("c70700000000 31c0 c3")  # mov dword [rdi], 0; xor eax, eax; ret
HANDLE_BYTES = 128


class Net:
    def __init__(self, path: str, offsets: Mapping[str, int]) -> None:
        self._library = ctypes.CDLL(path)
        base = (
            int(ctypes.cast(self._library.ncclGetUniqueId, c_void_p).value or 0) - offsets["ncclGetUniqueId"]
        )
        _overwrite(base + offsets["cudaGetDevice"], RETURN_DEVICE_0)
        table = (c_void_p * len(TABLE)).from_address(base + offsets["ncclNetSocket"])
        self._functions = {name: ctypes.CFUNCTYPE(c_int)(at) for name, at in zip(TABLE, table) if at}
        self._context = c_void_p()
        self._call("init", byref(self._context), c_size_t(0), None, None, None)

    def interfaces(self) -> list[str]:
        count, names = c_int(), []
        self._call("devices", byref(count))
        for device in range(count.value):
            properties = ctypes.create_string_buffer(1024)
            self._call("getProperties", device, properties)
            names.append((c_char_p.from_buffer(properties).value or b"").decode())
        return names

    def bootstrap_address(self) -> str:
        """Where rank 0 would have the others meet it. The id is a magic number and a sockaddr."""
        identity = ctypes.create_string_buffer(HANDLE_BYTES)
        _check("ncclGetUniqueId", self._library.ncclGetUniqueId(identity))
        return address_in(identity.raw[8:])

    def listen(self) -> tuple[bytes, c_void_p]:
        """A handle for the peer, which begins with a sockaddr, and the listener."""
        handle, listener = ctypes.create_string_buffer(HANDLE_BYTES), c_void_p()
        self._call("listen", self._context, 0, handle, byref(listener))
        return handle.raw, listener

    def join(self, handle: bytes, listener: c_void_p) -> tuple[c_void_p, c_void_p]:
        """Connect to one peer while accepting another. Neither call blocks."""
        state, sender, receiver = ctypes.create_string_buffer(handle, HANDLE_BYTES), c_void_p(), c_void_p()
        while not (sender and receiver):
            if not sender:
                self._call("connect", self._context, 0, state, byref(sender), byref(c_void_p()))
            if not receiver:
                self._call("accept", listener, byref(receiver), byref(c_void_p()))
        return sender, receiver

    def send(self, connection: c_void_p, address: int, size: int) -> c_void_p:
        request = c_void_p()
        self._call("isend", connection, c_void_p(address), c_size_t(size), 0, None, None, byref(request))
        return request

    def receive(self, connection: c_void_p, address: int, size: int) -> c_void_p:
        request = c_void_p()
        lists = byref(c_void_p(address)), byref(c_size_t(size)), byref(c_int()), byref(c_void_p())
        self._call("irecv", connection, 1, *lists, byref(c_void_p()), byref(request))
        return request

    def is_done(self, request: c_void_p) -> bool:
        done = c_int()
        self._call("test", request, byref(done), byref(c_int()))
        return bool(done.value)

    def _call(self, name: str, *arguments: Any) -> None:
        _check(name, self._functions[name](*arguments))


def address_in(sockaddr: bytes) -> str:
    return socket.inet_ntoa(sockaddr[4:8])


def _check(name: str, result: int) -> None:
    if result:
        raise RuntimeError(f"NCCL's {name} returned {result}. NCCL_DEBUG=INFO says why.")


def _overwrite(address: int, code: bytes) -> None:
    page, rights = address - address % mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    if ctypes.CDLL(None).mprotect(c_void_p(page), c_size_t(2 * mmap.PAGESIZE), rights):
        raise PermissionError("cannot change NCCL's code")
    ctypes.memmove(address, code, len(code))
