"""Carries a dataset between two nodes' rsync. The daemon listens only on its own node's loopback."""

from __future__ import annotations

import socket
import sys

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.datasets import PORT
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Empty

from .dial import Stream, dial, splice

CONNECT_SECONDS = 60
READERS_ADDRESS = "127.0.0.2"  # The daemon takes uploads only from 127.0.0.1.


def serve(request: Empty, stream: Stream) -> None:
    with socket.create_connection(("127.0.0.1", PORT), source_address=(READERS_ADDRESS, 0)) as daemon:
        splice(stream, daemon)


def main() -> None:
    """`datasets PEER` is rsync's RSYNC_CONNECT_PROG, whose input and output are one socket."""
    with socket.socket(fileno=0) as rsync, dial(sys.argv[2], "datasets", CONNECT_SECONDS) as peer:
        splice(Stream(rsync, rsync.makefile("rb")), peer)
