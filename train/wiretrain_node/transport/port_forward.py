"""A port forward: passes connections on a Unix socket, which one user may open, to a port in the node.

The host links the socket to where the SSH user finds it. So `forward` and `push` need no port on the host,
and no sudo for their data.
"""

from __future__ import annotations

import os
import socket
import sys
import threading
from contextlib import suppress

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import own_member
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_STATE

from .dial import Stream, splice

NOBODY = 65534


def main() -> None:
    path, port, uid = NODE_STATE.control / sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    # A server may listen on the node's name alone, which is its mesh address.
    addresses = ("127.0.0.1", "::1", own_member(NODE_STATE.members.require())["address"])
    listener = socket.socket(socket.AF_UNIX)
    path.unlink(missing_ok=True)
    os.umask(0o177)
    listener.bind(str(path))
    os.chown(path, uid, -1)
    listener.listen(128)
    os.setuid(NOBODY)
    while True:
        threading.Thread(target=_serve, args=(listener.accept()[0], addresses, port), daemon=True).start()


def _serve(visitor: socket.socket, addresses: tuple[str, ...], port: int) -> None:
    with visitor, visitor.makefile("rb") as reader:
        for address in addresses:
            with suppress(OSError), socket.create_connection((address, port)) as server:
                splice(Stream(visitor, reader), server)
                return
