"""Works out from vitals and counters what a node's workers are doing. Pure: time is an argument."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.activity import (
    Activity,
    Pace,
    Vitals,
    Work,
    waiting_share,
)

# Less than this each second is background: watchdogs, heartbeats, a logger's thread.
CPU_SECONDS, PAGE_FAULTS, IO_BYTES, NETWORK_BYTES = 0.05, 250, 16 << 10, 8 << 10
SILENT_SECONDS = 3
RECENT_VITALS = 60
DUMPED_FRAME = re.compile(r'^  File "(?:.*-packages/|(/job/src/))?(.*)", line (\d+) in (.*)')


class Use(NamedTuple):
    """What one process has used so far."""

    parent: int
    cpu: float = 0  # Seconds.
    childrens_cpu: float = 0  # Of those that it has waited for.
    faults: int = 0  # Pages of memory that it has begun to use.
    io: int = 0  # Bytes read and written, apart from sockets, also by those children.

    def since(self, earlier: Use, *, counts_cpu: bool) -> float:
        """In seconds' worth of background."""
        cpu = (self.cpu - earlier.cpu) * counts_cpu + self.childrens_cpu - earlier.childrens_cpu
        faults, io = self.faults - earlier.faults, self.io - earlier.io
        return max(0, cpu / CPU_SECONDS + faults / PAGE_FAULTS + io / IO_BYTES)


class Effort:
    """When work was last done. A burst counts when it comes, and a trickle never adds up."""

    def __init__(self, now: float) -> None:
        self.at, self._level = now, 0.0

    def add(self, amount: float, seconds: float, now: float) -> None:
        """`amount` is in seconds' worth of background."""
        self._level = max(0, self._level + amount - seconds)
        if self._level >= 1:
            self.at, self._level = now, 0


class Worker:
    def __init__(self, vitals: Vitals, now: float) -> None:
        self.vitals = self.at_last_step = vitals
        self.heard_at = self.moved_at = now
        self.effort = Effort(now)
        self.dump: list[str] | None = None  # Asked for since it fell silent.
        self.dumped_line = ""
        self.has_run = True  # Its Python, since the counters were last read.
        self._recent: deque[Vitals] = deque(maxlen=RECENT_VITALS)

    def hear(self, vitals: Vitals, now: float) -> None:
        has_stepped = vitals["steps"] != self.vitals["steps"]
        if has_stepped or vitals["groups"] != self.vitals["groups"]:
            self.moved_at = now
        elif self.vitals["where"] == "own" != vitals["where"]:  # Its work until now still counts.
            self.moved_at = max(self.moved_at, self.effort.at)
        self.has_run |= vitals["moves"] != self.vitals["moves"]
        if has_stepped:
            self.at_last_step = vitals
        if vitals["seconds"]:
            self._recent.append({**vitals, "stack": [], "groups": {}})
        self.vitals, self.heard_at, self.dump = vitals, now, None

    def work(self, now: float) -> Work:
        vitals, is_silent = self.vitals, now - self.heard_at > SILENT_SECONDS
        return Work(
            rank=vitals["rank"],
            steps=vitals["steps"],
            collectives=vitals["collectives"],
            groups=vitals["groups"],
            where="own" if is_silent else vitals["where"],
            silent=is_silent,
            still=now - self.moved_at,
            idle=now - max(self.effort.at, self.moved_at),
            pace=_pace(self._recent[0], vitals) if self._recent else None,
            stack=self.dump or vitals["stack"],
            own_line=self.dumped_line if self.dump else vitals["own_line"],
        )


class Monitor:
    """For one preparation or attempt."""

    def __init__(self, now: float) -> None:
        self.awaits: list[str] = []
        self._workers: dict[int, Worker] = {}  # By process id, oldest first.
        self._ended: dict[int, Vitals] = {}  # By rank.
        self._rest, self._dumping = Effort(now), 0
        self._last: tuple[Mapping[int, Use], Mapping[str, int], float] | None = None

    def hear(self, vitals: Vitals, now: float) -> None:
        self._workers.setdefault(vitals["pid"], Worker(vitals, now)).hear(vitals, now)

    def note_output(self, rank: int | None, now: float) -> None:
        for effort in [each.effort for each in self._live() if each.vitals["rank"] == rank] or [self._rest]:
            effort.at = now

    def note_pause(self, now: float) -> None:
        """The node has stood still, which is not the workers' doing."""
        self._rest.at = now
        for worker in self._workers.values():
            worker.heard_at = worker.moved_at = now

    def is_moving(self, seconds: float, now: float) -> bool:
        """Whether all workers make steps or collectives. The counters need not be read then."""
        if moves := bool(self._workers) and all(now - each.moved_at < seconds for each in self._live()):
            self._rest.at, self._last = now, None
        return moves

    def measure(self, processes: Mapping[int, Use], sockets: Mapping[str, int], now: float) -> None:
        for pid in self._workers.keys() - processes.keys():
            worker = self._workers.pop(pid)
            self._ended[worker.vitals["rank"]], self._rest.at = worker.at_last_step, now
        earlier, carried, at = self._last or (processes, sockets, now)
        self._last = processes, sockets, now
        efforts = {worker.vitals["pid"]: worker.effort for worker in self._live()}
        amounts = dict.fromkeys([*efforts.values(), self._rest], 0.0)
        for pid, use in processes.items():
            owner = pid
            while owner in processes and owner not in efforts:
                owner = processes[owner].parent
            # A wait for a GPU keeps a core busy, so a worker's own counts only while its Python runs.
            counts_cpu = pid not in self._workers or self._workers[pid].has_run
            amounts[efforts.get(owner, self._rest)] += use.since(
                earlier.get(pid, Use(0)), counts_cpu=counts_cpu
            )
        for worker in self._workers.values():
            worker.has_run = False
        moved = sum(max(0, count - carried.get(ends, 0)) for ends, count in sockets.items())
        amounts[self._rest] += moved / NETWORK_BYTES
        for effort, amount in amounts.items():
            effort.add(amount, now - at, now)

    def next_dump(self, now: float) -> int | None:
        """A silent worker to ask for its stack. One at a time, as all answer through one pipe."""
        for worker in self._live():
            if worker.dump is None and now - worker.heard_at > SILENT_SECONDS:
                worker.dump, self._dumping = [], worker.vitals["pid"]
                return self._dumping
        return None

    def hear_dump(self, lines: list[str]) -> None:
        """faulthandler writes the main thread last, and its innermost call first."""
        if (worker := self._workers.get(self._dumping)) and worker.dump is not None:
            for line in lines:
                if frame := DUMPED_FRAME.match(line):
                    is_own, *place = frame.groups()
                    worker.dump = ["{}:{} {}".format(*place), *worker.dump][-100:]
                    worker.dumped_line = worker.dumped_line or (worker.dump[0] if is_own else "")
                elif "most recent call first" in line:
                    worker.dump, worker.dumped_line = [], ""

    def activity(self, now: float, *, has_trained: bool) -> Activity:
        workers = sorted((worker.work(now) for worker in self._live()), key=lambda work: work["rank"])
        return Activity(
            workers=workers, idle=now - self._rest.at, awaits=self.awaits, has_trained=has_trained
        )

    def pace(self) -> Pace | None:
        """Of the worker that has waited least, from its first step to its last."""
        last = self._ended | {worker.vitals["rank"]: worker.at_last_step for worker in self._live()}
        paces = (
            _pace({**each, "steps": 1, "seconds": 0, "waited": 0, "in_collectives": 0}, each)
            for each in last.values()
        )
        return min(filter(None, paces), key=waiting_share, default=None)

    def _live(self) -> list[Worker]:
        """A script may leave the training to a child, which then has its rank."""
        return list({worker.vitals["rank"]: worker for worker in self._workers.values()}.values())


def _pace(first: Vitals, last: Vitals) -> Pace | None:
    if (seconds := last["seconds"] - first["seconds"]) <= 0:
        return None
    return Pace(
        seconds=seconds,
        steps_per_second=(last["steps"] - first["steps"]) / seconds,
        waited=min(1, (last["waited"] - first["waited"]) / seconds),
        in_collectives=min(1, (last["in_collectives"] - first["in_collectives"]) / seconds),
        diloco=last["diloco"],
    )
