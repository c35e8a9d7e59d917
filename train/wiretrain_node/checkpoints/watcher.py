"""Decides when this node's folder is between two saves, and cuts it there. Any thread may call it.

A worker waits at a step while the folder is looked at. If all workers find it the same at one step, then each
has finished what it wrote before, and none has begun what it writes after.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Optional

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Empty
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import (
    Cut,
    Evidence,
    Left,
    Looked,
    Moved,
    Name,
    Plan,
    Step,
)

from .disk import Disk, Look
from .journal import END, Journal
from .layouts import (
    LARGEST_NOTE_BYTES,
    LOG,
    SHARD,
    SHARDS_INDEX,
    TABLES,
    UNFINISHED,
    holds_weights,
    is_no_checkpoint,
    may_be_a_note,
)

REST_SECONDS = 0.9  # Without a change, before a folder counts as at rest.
RESTLESS_SECONDS = 2  # A note that changes at least so often, for longer than this, holds up no other file.
UNEVEN_SECONDS = 60  # Workers that have shared no step for so long are taken to count differently.
EXIT_SECONDS = (
    5  # If a worker's exit had been a failure, the supervisor would have stopped the others by now.
)
LOG_SECONDS = 60  # Between two cuts that only logs call for.
# A file that stays open for so long, and grows so slowly, is a log.
OPEN_SECONDS, SLOWEST_SAVE = 10, 100_000
# The same for one that is named like weights, such as a stream of activations, while the workers make steps.
OPEN_WEIGHTS_SECONDS, SLOWEST_WEIGHTS = 60, 10_000_000

Differences = dict[str, Optional[list[int]]]  # From the last cut. None for a deleted file.


class Watcher:
    def __init__(
        self,
        plan: Plan,
        journal: Journal,
        disk: Disk,
        *,
        now: Callable[[], float],
        is_alive: Callable[[int], bool],
    ) -> None:
        self._procs, self._journal, self._disk = plan["procs"], journal, disk
        self._now, self._is_alive = now, is_alive
        self.has_begun = self.is_stopping = False
        self.trains = self._resumes = True
        self.look = Look({}, set())
        self._differences: Differences = {}
        self._changed_at = self._cut_at = self._logged_at = now()
        self._streaks: dict[str, tuple[float, float]] = {}  # When each note began to change, and last did.
        self._opened: dict[str, tuple[float, int]] = {}  # When each file was first seen open, and its size.
        self._logs: set[str] = set()
        self._is_open = self._is_in_background = self._is_blind = False
        self._spans: dict[int, list[int]] = {}  # The steps at which each worker has seen the present state.
        self._next: dict[int, int] = {}  # The step at which each will look again.
        self._writing: set[int] = set()
        self._arrivals: dict[int, set[int]] = {}  # Who has reached each step since a file was open at it.
        self._left: dict[
            int, float
        ] = {}  # From when each worker that has exited counts as having ended well.
        self._base = 0  # Added to the workers' steps.

    @property
    def is_at_cut(self) -> bool:
        return not (self._is_open or self._journal.has_moves) and all(
            map(self._is_restless, self._differences)
        )

    def begin(self, *, resumes: bool) -> None:
        with self._journal.lock:
            self.has_begun, self._resumes, self._differences, self._streaks = True, resumes, {}, {}

    def at_step(self, request: Step) -> Looked:
        with self._journal.lock:
            worker, record = request["worker"], self._journal.record
            self._is_blind |= request["is_last"]
            record["has_stepped"] = not self._is_blind
            if self._is_blind:
                self._spans.clear()
                return Looked(is_early=False)
            if worker not in self._spans:
                self._enrol(worker)
            self._observe(is_between_saves=True)
            step = self._base + request["step"]
            self._spans[worker] = [min([step, *self._spans[worker]]), step]
            self._next[worker] = request["next"]
            (self._writing.add if request["is_writing"] else self._writing.discard)(worker)
            self._is_in_background = (
                self._is_in_background or bool(self._writing) or self._was_open_for_all(worker, step)
            )
            if self._is_open or self._writing or (self._is_in_background and not self._rests()):
                self._forget_spans()
            elif (steps := self._common_steps()) and (request["step"] > 1 or len(self._spans) >= self._procs):
                self._cut("background" if self._is_in_background else "steps", steps)
            return Looked(is_early=self._awaits_another(request["step"]))

    def left(self, request: Left) -> Empty:
        with self._journal.lock:
            if any(map(self._may_be_torn, request["interrupted"])):
                return {}
            is_told = self.is_stopping or request["is_told"]
            self._left[request["worker"]] = self._now() + (0 if is_told else EXIT_SECONDS)
            self._writing.discard(request["worker"])
            if is_told and self._have_ended_well():
                self._observe()
                self._cut("stop", [self._base | END] * 2)
        return {}

    def moved(self, request: Moved) -> Empty:
        with self._journal.lock:
            self._journal.note_move({**request, "step": self._base + request["step"]})
            self._changed_at = self._now()
            self._forget_spans()
        return {}

    def appends(self, request: Name) -> Empty:
        with self._journal.lock:
            logs = self._journal.record["logs"]
            if request["name"] not in logs:
                self._journal.record["logs"] = [*logs, request["name"]]
        return {}

    def stop(self) -> None:
        """Whoever has exited only just now may be the cause."""
        with self._journal.lock:
            self.is_stopping = True
            self._left = {worker: at for worker, at in self._left.items() if at <= self._now()}

    def tick(self) -> None:
        """Call it about once a second, for the cuts that no step brings about."""
        with self._journal.lock:
            if self.is_stopping or not (self.has_begun and self.trains):
                return
            self._observe()
            if self._is_open or not self._rests():
                return
            if self._have_ended_well() and self._journal.last["evidence"] != "end":
                self._cut("end", [self._base | END] * 2)
                return
            spans = self._live_spans()
            is_uneven = all(spans) and not self._writing and self._now() - self._cut_at > UNEVEN_SECONDS
            if (not spans and self._have_ended_well()) or not self._spans or (spans and is_uneven):
                self._cut("rest", None)

    def end(self, *, is_well: bool) -> None:
        """The workers have gone."""
        with self._journal.lock:
            self._observe()
            if is_well:
                self._cut("end", [self._base | END] * 2)
            elif not self._journal.record["has_stepped"]:
                self._cut("rest", None, has_logs=True)
            self.trains = False

    def present(self) -> Cut:
        """The changes since the last cut, but for files that are being written."""
        with self._journal.lock:
            self._observe()
            cut = self._journal.changes(self.look, "rest", without=self._opened.keys() - self._logs)
            return self._marked(cut)

    def _may_be_torn(self, name: str) -> bool:
        """A status file that the script keeps rewriting is of no save."""
        is_note = is_no_checkpoint(name) and name in self._journal.record["known"]
        look = self._journal.look()
        return not is_note and (not name or name in look.stamps or name in look.folders)

    def _enrol(self, worker: int) -> None:
        """The workers of a later program count their steps from 1 again."""
        if self._spans and not any(map(self._is_alive, self._spans)):
            self._base += END + 1
            self._spans, self._next, self._left, self._writing = {}, {}, {}, set()
        self._spans[worker] = []

    def _was_open_for_all(self, worker: int, step: int) -> bool:
        """What only a late worker finds open may be the ordinary save of one that has passed the step."""
        if self._is_open or step in self._arrivals:
            self._arrivals.setdefault(step, set()).add(worker)
            return self._arrivals[step] >= self._spans.keys() - self._left.keys()
        return False

    def _awaits_another(self, step: int) -> bool:
        """One that went on, and wrote as it may after every step, would leave the others another folder."""
        if not self._differences or self._is_in_background or self.is_stopping:
            return False
        return any(
            due == step and worker not in self._left and self._is_alive(worker)
            for worker, due in self._next.items()
        )

    def _live_spans(self) -> list[list[int]]:
        return [span for worker, span in self._spans.items() if worker not in self._left]

    def _common_steps(self) -> list[int] | None:
        if not ((spans := self._live_spans()) and all(spans)):
            return None
        first, last = max(span[0] for span in spans), min(span[1] for span in spans)
        return [first, last] if first <= last else None

    def _forget_spans(self) -> None:
        self._spans = {worker: [] for worker in self._spans}

    def _have_ended_well(self) -> bool:
        return bool(self._spans) and all(
            self._left.get(each, math.inf) <= self._now() for each in self._spans
        )

    def _rests(self) -> bool:
        return self._now() - self._changed_at >= REST_SECONDS

    def _is_restless(self, name: str) -> bool:
        return name in self._journal.record["restless"]

    def _observe(self, *, is_between_saves: bool = False) -> None:
        now, look, record = self._now(), self._journal.look(), self._journal.record
        known, stamps = record["known"], look.stamps
        written = {name: stamp for name, stamp in stamps.items() if known.get(name) != stamp}
        self._opened = {
            name: self._opened.get(name, (now, stamp[0]))
            for name, stamp in written.items()
            if self._disk.is_open(name)
        }
        appended = set(record["logs"])
        judged = self._opened if is_between_saves or not self._spans else ()
        held = {name for name in judged if self._is_held_as_log(name, written[name][0])}
        self._logs = held | {name for name in written if name in appended or LOG.fullmatch(name)}
        self._is_open = bool(self._opened.keys() - self._logs)
        held = {name for name in held if now - self._opened[name][0] > REST_SECONDS}
        record["logs"] = sorted((appended | held) & stamps.keys())
        differences: Differences = {name: written[name] for name in written.keys() - self._logs}
        differences |= dict.fromkeys(known.keys() - stamps.keys())
        before, self._differences, self.look = self._differences, differences, look
        self._streaks = {
            name: each for name, each in self._streaks.items() if now - each[1] <= RESTLESS_SECONDS
        }
        changed = [n for n in before.keys() | differences.keys() if before.get(n, 0) != differences.get(n, 0)]
        for name in changed:
            if name in stamps and may_be_a_note(name, stamps[name][0]):
                self._streaks[name] = self._streaks.get(name, (now, now))[0], now
        if self.has_begun:
            record["restless"] = [
                n for n, (began, last) in self._streaks.items() if last - began > RESTLESS_SECONDS
            ]
        if changed:
            self._forget_spans()
            self._changed_at = self._changed_at if all(map(self._is_restless, changed)) else now

    def _is_held_as_log(self, name: str, size: int) -> bool:
        if name.endswith((*UNFINISHED, SHARD, SHARDS_INDEX)):
            return False
        seconds, grown = self._now() - self._opened[name][0], size - self._opened[name][1]
        if holds_weights(name):
            return bool(self._spans) and seconds >= OPEN_WEIGHTS_SECONDS and grown < seconds * SLOWEST_WEIGHTS
        return name.endswith(TABLES) or (seconds >= OPEN_SECONDS and grown < seconds * SLOWEST_SAVE)

    def _cut(self, evidence: Evidence, steps: list[int] | None, *, has_logs: bool = False) -> None:
        journal, stamps, last, now = self._journal, self.look.stamps, self._journal.last, self._now()
        is_final = evidence in ("end", "stop")
        is_save = not all(may_be_a_note(name, stamp[0]) for name, stamp in self._differences.items() if stamp)
        logs = self._logs if has_logs or is_final or is_save else set()
        if self._differences:
            logs = logs or self._logs - journal.record["known"].keys()
        if now - self._logged_at > LOG_SECONDS:
            logs = logs or {name for name in self._logs if stamps[name][0] <= LARGEST_NOTE_BYTES}
        has_news = logs or journal.has_moves or (self._differences if steps else not self.is_at_cut)
        self._cut_at, self._is_in_background, self._arrivals = now, False, {}
        if (
            steps
            and last["steps"]
            and last["evidence"] in ("steps", "background")
            and not (has_news or is_final)
        ):
            last["steps"] = [last["steps"][0], steps[1]]
        elif has_news or steps:
            cut = journal.changes(self.look, evidence, without=self._logs - logs)
            # A cut that only logs call for must not claim the steps of the one before it.
            steps = steps and [min(max(steps[0], cut["after"] + 1), steps[1]), steps[1]]
            journal.add(self._marked({**cut, "steps": steps}), self.look)
            self._differences, self._logged_at = {}, now if logs else self._logged_at

    def _marked(self, cut: Cut) -> Cut:
        has_begun = cut["after"] or (cut["steps"] and cut["steps"][0] > 1 and self._spans)
        for name, entry in cut["written"].items():
            if name in self._logs:
                entry["is_log"] = True
            if self._is_restless(name) and not (self._spans and not is_no_checkpoint(name)):
                entry["is_restless"] = True
            if not (has_begun or self._resumes or cut["evidence"] in ("end", "stop")):
                entry["is_early"] = True
        return cut
