"""Tells the supervisor what happens inside the user's Python."""

import json
import os
from contextlib import suppress


def tell(**event: object) -> None:
    """Never blocks or fails, as this process may outlive the launch."""
    with suppress(OSError, KeyError):
        flags = os.O_WRONLY | os.O_NONBLOCK | os.O_APPEND
        with open(os.open(os.environ["WIRETRAIN_EVENTS_PIPE"], flags), "w") as pipe:
            pipe.write(json.dumps(event) + "\n")
