"""Waiting for conditions and for work done side by side."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

POLL_INTERVAL = 0.1


def became_true(condition: Callable[[], bool], *, within: float) -> bool:
    """Poll until the condition holds or `within` seconds have passed, and say which came first."""
    deadline = time.monotonic() + within
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_INTERVAL)
    return True


def in_parallel(tasks: Iterable[Callable[[], object]]) -> None:
    """Run the tasks in threads. Once all have ended, raise the first one's failure, if any."""
    with ThreadPoolExecutor(max_workers=8) as pool:
        futures = [pool.submit(task) for task in tasks]
    for future in futures:
        future.result()
