"""Waits on conditions, with deadlines."""

import time


def wait_for(condition, what, seconds=90, *, every=0.5):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(every)
    return result


def holds_for(condition, what, seconds):
    """For what must not happen while time passes."""
    end = time.monotonic() + seconds

    def lasted():
        assert condition(), f"{what} did not hold for {seconds} s"
        return time.monotonic() > end

    wait_for(lasted, what, seconds + 60)
