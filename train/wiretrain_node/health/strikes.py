"""Which hosts an elastic job is better off without. Pure."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Collection, Mapping

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import Failure

from .postmortem import TRACEBACK

LIKE_STRIKES, STRIKES = 2, 3  # Among the last three failures. Two that differ may be chance.
WITHIN_SECONDS = 3600
ERROR_LINE = re.compile(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)", re.M)


def signature(failure: Failure) -> str:
    """The same for one bug on any host."""
    errors = ERROR_LINE.findall(failure["output"]) if TRACEBACK in failure["output"] else []
    return re.sub(r"\d+", "", errors[-1] if errors else failure["message"].partition(". ")[0])


class Strikes:
    def __init__(self, left_out: Mapping[str, str]) -> None:
        self.left_out = dict(left_out)
        self._last: deque[tuple[str | None, str, float]] = deque(maxlen=STRIKES)
        self._bugs: set[str] = set()  # The signatures that are the job's own.
        self._on_trial: tuple[str, str, float] | None = None  # The host just left out, why and when.

    def note(
        self, cause: Failure | None, others: Collection[Failure], now: float, *, may_spare: bool
    ) -> None:
        """One failed attempt. `cause` is None unless a host's own processes have failed or hung.

        `others` are the failures on other hosts that were no reaction to it.
        """
        trial, self._on_trial = self._on_trial, None
        mark = signature(cause) if cause else ""
        if (
            trial and trial[1] == mark and now - trial[2] < WITHIN_SECONDS
        ):  # The failure has followed the job.
            self.readmit([trial[0]])
            self._bugs.add(mark)
        if cause is None or mark in self._bugs or any(signature(other) == mark for other in others):
            self._last.append((None, mark, now))
            return
        host = cause["host"]
        self._last.append((host, mark, now))
        own = [each for name, each, at in self._last if name == host and now - at < WITHIN_SECONDS]
        if may_spare and (len(own) >= STRIKES or own.count(mark) >= LIKE_STRIKES):
            self.left_out[host], self._on_trial = cause["message"], (host, mark, now)

    def readmit(self, hosts: Collection[str]) -> None:
        self.left_out = {host: why for host, why in self.left_out.items() if host not in hosts}
        self._last = deque((each for each in self._last if each[0] not in hosts), maxlen=STRIKES)
