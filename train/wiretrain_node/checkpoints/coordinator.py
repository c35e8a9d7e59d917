"""Decides when the fleet takes a snapshot, and which one it resumes from.

A snapshot covers all nodes' folders, and takes each save once none of its files changes any more. The methods
are generators: each yields the requests that it wants sent, and is given the answers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, Union

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError, listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import A, Call, Empty, Q
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import (
    KEEP,
    LOOK,
    PING,
    RESTORE,
    STAGE,
    STATE,
    Changes,
    Keep,
    Plan,
    Restore,
    Stage,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import (
    RESULT_ATTEMPT,
    File,
    Snapshot,
    Stamps,
    State,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import Event

from . import rules
from .layouts import Unit, checkpoint_files, choose_newest, holds_weights, unit_of
from .motion import Motion

QUIET_SECONDS = 1.0  # Between two looks at the folders.
PATIENCE_LOOKS = 30  # A save that differs from the one before it is taken after so many.
RETRY_LOOKS = 10
POLL_SECONDS, START_SECONDS = 0.1, 60
SILENT_SECONDS = 20  # A mirror that has not answered a ping for so long is taken to have ended.

T = TypeVar("T")


class ReplicaFailed(WiretrainError):
    def __init__(self, host: str, cause: object) -> None:
        super().__init__(f"{host}: {cause}")
        self.host = host


class Round(NamedTuple):
    """One request to several replicas at once. A failure is thrown in as ReplicaFailed."""

    call: Call[Any, Any]
    request: Mapping[str, object]
    hosts: list[str]


class Pause(NamedTuple):
    """It is over sooner if the workers end."""

    seconds: float


class Ending(NamedTuple):
    """How this node's workers have ended."""

    cut_short: bool
    term: int = 0  # Of an island's shared weights.


Steps = Generator[Union[Round, Pause], Any, T]


def poll_pause(hosts: int) -> float:
    """Between two calls of a mirror that waits for another, so that a large job does not flood one node."""
    return POLL_SECONDS * max(1, hosts / 8)


class SnapshotCoordinator:
    def __init__(self, plan: Plan, *, say: Callable[[str], None], tell: Callable[[Event], None]) -> None:
        """`say` is for the log, and `tell` for the supervisor."""
        self._tell = tell
        self._plan, self._hosts, self._say = plan, list(plan["addresses"]), say
        self._motion = Motion({})
        self._seen: dict[str, Stamps] = {}
        self._judged: object = None  # What the folders offered when a snapshot was last tried.
        self._again_at = math.inf  # The look at which to try again, even if they offer the same.
        self._doubted_at: dict[str, int] = {}  # The look since which each family of saves is in doubt.
        self._complaints: set[str] = set()
        self._announced: dict[str, File] = {}

    def run(self, now: Callable[[], float], ending: Callable[[], Ending | None]) -> Steps[None]:
        """A whole attempt. Raises ReplicaFailed if the checkpoint cannot be restored."""
        deadline = now() + START_SECONDS
        while not (yield from self._all_answer()) and now() < deadline:
            yield Pause(poll_pause(len(self._hosts)))
        yield from self.restore()
        looked_at = now()
        # It keeps watching while other nodes still save, as the grace of a stop may end before they do.
        while (end := ending()) is None or (yield from self._others_train()):
            yield Pause(poll_pause(len(self._hosts)) if end else QUIET_SECONDS)
            if now() - looked_at >= QUIET_SECONDS:
                yield from self.watch()
                looked_at = now()
        yield from self.finish(end)

    def restore(self) -> Steps[None]:
        """Give every node the newest whole checkpoint."""
        states = yield from self._ask(STATE, Empty())
        old, last = _newest(states), max(states.values(), key=lambda state: state["epoch"])
        # If the snapshot has come from hosts that trained later, these folders are behind it.
        is_behind = bool(last["epoch"]) and last["epoch"] < old["id"][:2]
        current = [
            host
            for host, state in states.items()
            if state["epoch"] == last["epoch"] and not (state["restoring"] or is_behind)
        ]
        changes = rules.unless_wiped((yield from self._ask(STAGE, Stage(skip=[]), current)))
        if last["epoch"]:
            cut_short = self._plan["cut_short"]
            merged = rules.merge(old, changes, hosts=last["members"], busy=(), trusts=lambda _: not cut_short)
        else:
            merged = rules.adopt(old, changes)
        for unit, doubt in merged.held.items():
            self._say(f"leaving out {unit.path}: {doubt.reason}")
        id = [*self._plan["epoch"], 0]
        snapshot = _snapshot(id, merged.files, old.get("restless", []))
        if seed := next((state["seed"] for state in states.values() if "seed" in state), None):
            if own := [
                name for name in checkpoint_files(snapshot) if holds_weights(name) or name in seed["files"]
            ]:
                self._tell(Event(warning=f"job_resume_from is not used, as the nodes hold {listed(own)}."))
            else:
                snapshot = _snapshot(id, merged.files | seed["files"], [])
        yield from self._keep(snapshot, merged, changes, states)
        yield from self._ask(RESTORE, Restore(current=current))
        states = yield from self._ask(STATE, Empty())
        self._seen = {host: state["seen"] for host, state in states.items()}
        self._motion = Motion(self._seen)

    def watch(self) -> Steps[None]:
        """Call this every QUIET_SECONDS. It copies the saves that have not changed since the last call."""
        motion = self._motion
        try:
            motion.note((yield from self._look()))
            if names := motion.newly_endless():
                self._say(f"not copied, as it never comes to rest: {listed(names)}")
            offer = (motion.offer(self._seen), motion.restless())
            if (offer != self._judged and any(offer)) or motion.looks >= self._again_at:
                self._judged, self._again_at = offer, math.inf
                yield from self._take(trusts=self._has_waited_for)
        except ReplicaFailed as error:
            self._again_at = motion.looks + RETRY_LOOKS
            self._complain([f"cannot take a snapshot, so the last one stays: {error}"])

    def _others_train(self) -> Steps[bool]:
        """Whether workers on any node may still be saving. If a node does not answer, `finish` says so."""
        with suppress(ReplicaFailed):
            return any(state.get("trains") for state in (yield from self._ask(STATE, Empty())).values())
        return False

    def finish(self, ending: Ending) -> Steps[None]:
        """Copy the last save, now that the workers have ended."""
        try:
            self._motion.settle((yield from self._look()))
            if self._motion.offer(self._seen) or self._again_at < math.inf:
                yield from self._take(trusts=lambda _: not ending.cut_short)
            if self._plan["is_island"] and not ending.cut_short:
                last = _newest((yield from self._ask(STATE, Empty())))
                last["id"] = [self._plan["epoch"][0], RESULT_ATTEMPT, ending.term]
                yield from self._ask(KEEP, Keep(snapshot=last, seen={}))
        except ReplicaFailed as error:
            if (yield from self._may_have_saved()):
                warning = f"the last save may be only on the host that wrote it. It was not copied: {error}"
                self._tell(Event(warning=warning))

    def _may_have_saved(self) -> Steps[bool]:
        """By the last look at all folders, and a new one at this node's."""
        with suppress(ReplicaFailed):
            looks = yield from self._ask(LOOK, Empty(), [self._plan["host"]])
            return self._motion.has_files or any(look["stamps"] for look in looks.values())
        return True

    def _all_answer(self) -> Steps[bool]:
        try:
            yield from self._ask(PING, Empty())
        except ReplicaFailed as error:
            self._tell(Event(awaits=[error.host]))
            return False
        self._tell(Event(awaits=[]))
        return True

    def _look(self) -> Steps[dict[str, Stamps]]:
        return {host: look["stamps"] for host, look in (yield from self._ask(LOOK, Empty())).items()}

    def _take(self, *, trusts: Callable[[Unit], bool]) -> Steps[None]:
        motion = self._motion
        # After a failure some nodes may have kept a snapshot, and the next one must build on it.
        states = yield from self._ask(STATE, Empty())
        old = _newest(states)
        request = Stage(skip=sorted(motion.unfinished()))
        changes = rules.unless_wiped((yield from self._ask(STAGE, request)))
        if motion.note_again((yield from self._look())):
            self._judged = None
        changes = {host: rules.without(each, motion.restless()) for host, each in changes.items()}
        merged = rules.merge(old, changes, hosts=self._hosts, busy=motion.unfinished(), trusts=trusts)
        self._note_doubts(merged)
        restless = motion.restless(old.get("restless", []))
        snapshot = _snapshot([*old["id"][:-1], old["id"][-1] + 1], merged.files, restless)
        is_everywhere = all(state["snapshots"][:1] == [old] for state in states.values())
        if merged.taken or restless != old.get("restless", []) or not is_everywhere:
            yield from self._keep(snapshot, merged, changes, states)

    def _keep(
        self,
        snapshot: Snapshot,
        merged: rules.Merged,
        changes: Mapping[str, Changes],
        states: Mapping[str, State],
    ) -> Steps[None]:
        seen = {host: rules.seen_after(merged, each, states[host]["seen"]) for host, each in changes.items()}
        yield from self._ask(KEEP, Keep(snapshot=snapshot, seen=seen))
        self._seen = {host: state["seen"] for host, state in states.items()} | seen
        files = snapshot["files"]
        if files != self._announced and (newest := snapshot["newest"]):
            size = sum(entry["stamp"][0] for entry in files.values())
            self._say(f"every node holds {len(files)} file(s), {size / 1e6:.1f} MB; the newest is {newest}")
        self._announced = files

    def _has_waited_for(self, unit: Unit) -> bool:
        return self._motion.looks - self._doubted_at.get(unit.family, math.inf) >= PATIENCE_LOOKS

    def _note_doubts(self, merged: rules.Merged) -> None:
        """The wait for a family goes on while the script writes its next save, which may be as unusual."""
        looks, busy = self._motion.looks, {unit_of(name).family for name in self._motion.unfinished()}
        doubted = {unit.family for unit, doubt in merged.held.items() if not doubt.certain}
        self._doubted_at = {
            family: self._doubted_at.get(family, looks)
            for family in doubted | (busy & self._doubted_at.keys())
        }
        self._again_at = min(
            (self._doubted_at[family] + PATIENCE_LOOKS for family in doubted), default=math.inf
        )
        self._complain(
            [f"not copying {unit.path} yet: {doubt.reason}" for unit, doubt in merged.held.items()]
        )

    def _complain(self, complaints: list[str]) -> None:
        for complaint in complaints:
            if complaint not in self._complaints:
                self._say(complaint)
        self._complaints = set(complaints)

    def _ask(self, call: Call[Q, A], request: Q, hosts: list[str] | None = None) -> Steps[dict[str, A]]:
        answers: dict[str, A] = yield Round(call, request, self._hosts if hosts is None else hosts)
        return answers


def _snapshot(id: list[int], files: dict[str, File], restless: list[str]) -> Snapshot:
    snapshot = Snapshot(id=id, files=files, restless=restless)
    return {**snapshot, "newest": choose_newest(snapshot)}


def _newest(states: Mapping[str, State]) -> Snapshot:
    kept = (snapshot for state in states.values() for snapshot in state["snapshots"])
    return max(kept, key=lambda snapshot: snapshot["id"], default=Snapshot(id=[0], files={}))
