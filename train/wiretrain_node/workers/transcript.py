"""What the programs of one preparation or attempt print and tell, sorted by who it comes from."""

from __future__ import annotations

import time
from collections import defaultdict
from contextlib import suppress

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import Participant
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reasons import Reason
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Suspect
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.schema import Invalid, parse
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import CHANNELS, Event

from ..health.monitor import Monitor
from ..health.postmortem import Trail
from . import usage
from .commands import COMMAND
from .journal import Journal
from .remarks import Notes


class Transcript:
    def __init__(self, seat: Participant, journal: Journal, notes: Notes, *, takes_notes: bool) -> None:
        self.trails: defaultdict[str, Trail] = defaultdict(Trail)
        self.ranks: dict[str, int] = {}  # By source.
        self.monitor = Monitor(time.monotonic())
        self.restored: Event | None = None
        self.failed_on: str | None = None
        self.problem: tuple[Reason, str] | None = None
        self.is_unfit = False  # The problem is one that no restart can mend on this node.
        self.in_step: bool | None = None
        self.term = 0
        self.launchers: set[int] = set()
        self.seen: set[str] = set()  # The kinds of evidence that remarks.judge weighs.
        self._seat, self._journal, self._notes, self._takes_notes = seat, journal, notes, takes_notes
        self._oom_kills = usage.oom_kills()

    def record(self, source: str, lines: list[str]) -> None:
        lines = self.trails[source].without_noise(lines)
        self.trails[source].extend(self._journal.write(self._shown(source), lines), time.monotonic())
        self.monitor.note_output(self.ranks.get(source), time.monotonic())

    def redraw(self, source: str, bar: str) -> None:
        self._journal.redraw(self._shown(source), bar)
        self.monitor.note_output(self.ranks.get(source), time.monotonic())

    def end(self, source: str, status: int, *, signalled: bool = False) -> None:
        self.trails[source].end(status, time.monotonic(), signalled=signalled)
        self.trails[source].out_of_memory = usage.oom_kills() > self._oom_kills

    def hear(self, lines: list[str]) -> None:
        for line in lines:
            with suppress(Invalid, KeyError):  # The job can write to this pipe as well.
                self._take(parse(Event, line))

    def suspect(self, host: str) -> Suspect | None:
        """torchrun's own failure counts only if no worker's explains it."""
        workers = (
            self.trails.get(source, Trail()).suspect(host=host, name=f"rank {rank}", rank=rank)
            for source, rank in self.ranks.items()
        )
        others = (
            trail.suspect(host=host, name=f"job_{name}" if name in ("setup", COMMAND) else name, rank=None)
            for name, trail in self.trails.items()
            if name not in self.ranks
        )
        first = min(filter(None, workers), key=lambda s: (s["doubt"], s["at"]), default=None)
        return first or next(filter(None, others), None)

    def _take(self, event: Event) -> None:
        if "vitals" in event:
            self.monitor.hear(event["vitals"], time.monotonic())
            self.seen.update(["stepped"] if event["vitals"]["steps"] else [])
        elif "awaits" in event:
            self.monitor.awaits = event["awaits"]
        elif "restored" in event:
            self.restored = event
        elif "note" in event and self._takes_notes:
            self._notes.remark(event["note"], event["note"])
        elif "remark" in event:
            self._notes.remark(f"remark on {event['topic']}"[:100], event["remark"], is_logged=True)
        elif "warning" in event:
            self._notes.warn(event["warning"])
        elif "in_step" in event:
            self.in_step, self.term = event["in_step"], event.get("term", 0)
        elif "launcher" in event:
            self.launchers.add(event["launcher"])
        elif "joined" in event:
            self.seen.add("joined" if event["joined"] else "apart")
        elif "compressing" in event or "compressed" in event:
            self.seen.update(kind for kind, is_so in event.items() if is_so)
        elif "problem" in event:
            (message,) = self._journal.write("wiretrain", [event["problem"]])
            self.problem = event.get("reason", "unfit"), message
            self.is_unfit |= event.get("is_unfit", False)
        elif "failed_on" in event:
            self.failed_on = event["failed_on"]
        elif event["local_rank"] in range(self._seat["procs"]):
            source = CHANNELS.worker(event["local_rank"])
            self.ranks[source] = event["rank"]
            if "status" in event:
                self.end(source, event["status"], signalled=event["signalled"])

    def _shown(self, source: str) -> str:
        """job_command has one output for all of the node's ranks."""
        if source == COMMAND:
            first, procs = self._seat["first_rank"], self._seat["procs"]
            return f"rank{first}" + f"-{first + procs - 1}" * (procs > 1)
        return f"rank{self.ranks[source]}" if source in self.ranks else source
