"""A launch's log on one node: lines of `time source text`, in segments of bounded total size."""

from __future__ import annotations

import json
import math
import re
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timezone

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import DataDir, LaunchDir

SEGMENTS = 8
# Masking anything shorter would garble the log, and give the value away by its context.
SHORTEST_MASKED_SECRET = 4
# All the launches on a node together keep this many times one launch's limit.
LAUNCHES_AT_LIMIT = 8
BAR_SECONDS, BAR_LOG_SECONDS = 0.5, 30
LONGEST_BAR = 500


class Journal:
    def __init__(self, folder: LaunchDir, *, limit: int, secrets: Iterable[str]) -> None:
        self._folder = folder
        self._segment_bytes = limit // SEGMENTS
        self._number = max(folder.segments(), default=0) + 1
        self._size = 0
        parts = {part for secret in secrets for part in re.split(r"[\r\n]", secret)}
        masked = sorted(
            (part for part in parts if len(part) >= SHORTEST_MASKED_SECRET), key=len, reverse=True
        )
        self.secrets = masked
        self._pattern = re.compile("|".join(map(re.escape, masked))) if masked else None
        self._lock = threading.Lock()  # Notifications write from threads of their own.
        self._bars: dict[str, str] = {}
        self._published: dict[str, str] = {}
        self._published_at = -math.inf
        self._logged_at: dict[str, float] = {}

    def mask(self, text: str) -> str:
        return self._pattern.sub("********", text) if self._pattern else text

    def write(self, source: str, lines: list[str]) -> list[str]:
        """Return the lines as they were written, with secrets masked."""
        lines = list(map(self.mask, lines)) if self._pattern else lines
        stamp = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3]
        records = [f"{stamp}Z {source} {line}\n".encode() for line in lines]
        with self._lock, suppress(OSError):  # A full disk costs the log, not the job.
            while records:
                records = self._append(records)
        return lines

    def redraw(self, source: str, bar: str) -> None:
        """The log gets a progress bar now and then, and whoever watches gets it from a file of its own."""
        # Its end may be the start of a secret, which could not be masked yet.
        is_risky = any(
            secret.startswith(bar[start:]) for secret in self.secrets for start in _starts(bar, secret)
        )
        if not bar.strip() or is_risky:
            self._bars.pop(source, None)
            return
        self._bars[source] = self.mask(bar)[:LONGEST_BAR]
        now = time.monotonic()
        if now - self._logged_at.setdefault(source, now) > BAR_LOG_SECONDS:
            self._logged_at[source] = now
            self.write(source, [bar])

    def publish_bars(self) -> None:
        if self._bars != self._published and time.monotonic() - self._published_at > BAR_SECONDS:
            self._published, self._published_at = dict(self._bars), time.monotonic()
            with suppress(OSError):  # Not durably: that would be two disk flushes a second.
                self._folder.bars.with_suffix(".new").write_text(json.dumps(self._bars))
                self._folder.bars.with_suffix(".new").replace(self._folder.bars)

    def _append(self, records: list[bytes]) -> list[bytes]:
        """Fill the current segment and return what is left. Old segments are dropped, except the first."""
        with self._folder.segment(self._number).open("ab") as stream:
            for index, record in enumerate(records, 1):
                self._size += stream.write(record)
                if self._size >= self._segment_bytes:
                    self._number, self._size = self._number + 1, 0
                    if self._number > SEGMENTS:
                        self._folder.segment(self._number - SEGMENTS + 1).unlink(missing_ok=True)
                    return records[index:]
        return []


def _starts(bar: str, secret: str) -> range:
    return range(max(0, len(bar) - len(secret) + 1), len(bar) - SHORTEST_MASKED_SECRET + 1)


def prune(data: DataDir, *, limit: int) -> None:
    """Make room for one more launch by dropping the oldest output. The launches' records stay."""
    room = limit * (LAUNCHES_AT_LIMIT - 1)
    segments = [(path.stat(), path) for path in data.jobs.glob("*/logs/*/output-*.log")]
    for stat, path in sorted(segments, key=lambda entry: entry[0].st_mtime, reverse=True):
        room -= stat.st_size
        if room < 0:
            path.unlink()
