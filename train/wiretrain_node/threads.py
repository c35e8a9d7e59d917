"""Threads that the node cannot do without."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)


def start_vital(loop: Callable[[], None]) -> None:
    """If the loop raises, the supervisor logs that and exits, and the node is restarted."""

    def guarded() -> None:
        try:
            loop()
        except Exception:
            log.exception("supervisor: a loop failed")
            os._exit(1)

    threading.Thread(target=guarded, daemon=True).start()
