"""Keeps torch's stores on a pod's loopback. They have no authentication, and a pod has no firewall."""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

PARAMETERS = ("host_name", "port", "world_size", "is_master")


def listen_on_loopback(init: Callable[..., None], store: Any, *args: Any, **kwargs: Any) -> None:
    """A TCPStore listens on every interface, whatever host it is given, unless it gets a socket."""
    given = dict(zip(PARAMETERS, args)) | kwargs
    is_local = given.get("host_name") in ("127.0.0.1", "localhost")
    if is_local and given.get("is_master") and given.get("master_listen_fd") is None:
        with suppress(OSError):  # The port is taken: torch shares the server that has it, or says so.
            listener = socket.create_server(("127.0.0.1", given["port"]))
            port = listener.getsockname()[1]
            args = (args[0], port, *args[2:]) if len(args) > 1 else args
            kwargs |= {"master_listen_fd": listener.detach(), **({} if len(args) > 1 else {"port": port})}
    init(store, *args, **kwargs)
