"""Decides when the fleet takes a snapshot, and which one it resumes from.

A snapshot covers all nodes' folders at a moment when none changes, so that a checkpoint's shards belong
together. The methods are generators: each yields the requests that it wants sent, and is given the answers.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeVar

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError, listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import (
    KEEP,
    LOOK,
    RESTORE,
    STAGE,
    STATE,
    A,
    Changes,
    Keep,
    Nothing,
    Operation,
    Plan,
    Q,
    Restore,
    Snapshot,
    Stamps,
    State,
)

from . import rules

QUIET_SECONDS = 1.0
RESTLESS_SECONDS = 120

T = TypeVar("T")


class Round(NamedTuple):
    """One request to several replicas at once. A failure is thrown in as a WiretrainError."""

    operation: Operation[Any, Any]
    request: object
    hosts: list[str]


Steps = Generator[Round, Any, T]


class Conductor:
    def __init__(self, plan: Plan, *, say: Callable[[str], None]) -> None:
        self._plan, self._hosts, self._say = plan, list(plan["addresses"]), say
        self._snapshot = Snapshot(id=[], files={})
        self._seen: dict[str, Stamps] = {}
        self._last_look: dict[str, Stamps] = {}
        self._rested_at: float | None = None
        self._complaint: str | None = None

    def restore(self) -> Steps[None]:
        """Give every node the newest whole checkpoint."""
        states = yield from self._ask(STATE, Nothing())
        old = self._newest(states)
        last = max(states.values(), key=lambda state: state["epoch"])
        current = [
            h for h, state in states.items() if state["epoch"] == last["epoch"] and not state["restoring"]
        ]
        changes = rules.unless_wiped((yield from self._ask(STAGE, Nothing(), current)))
        gone = set(last["members"]) - changes.keys()
        if last["epoch"] and (
            reason := rules.doubt(old, changes, gone=gone, cut_short=self._plan["cut_short"])
        ):
            self._say(f"going back to the last snapshot: {reason}")
            changes = {}
        yield from self._keep(rules.merge(old, changes, id=[*self._plan["epoch"], 0]), changes)
        yield from self._ask(RESTORE, Restore(current=current))
        states = yield from self._ask(STATE, Nothing())
        self._seen = self._last_look = {host: state["seen"] for host, state in states.items()}

    def watch(self, now: float) -> Steps[None]:
        """Take a snapshot if the folders have not changed since the last call, QUIET_SECONDS ago."""
        try:
            look = yield from self._ask(LOOK, Nothing())
            rests = look == self._last_look and (look == self._seen or (yield from self._take(look)))
        except WiretrainError as error:
            if str(error) != self._complaint:
                self._say(f"cannot take a snapshot, so the last one stays: {error}")
            self._complaint = str(error)
            return
        self._last_look, self._complaint = look, None
        if rests or self._rested_at is None:
            self._rested_at = now
        elif now - self._rested_at > RESTLESS_SECONDS:
            self._rested_at = now
            busy = {name for h in look for name in look[h] if look[h][name] != self._seen[h].get(name)}
            self._say(f"no snapshot, as the folder does not come to rest. Changing: {listed(sorted(busy))}")

    def _take(self, quiet: dict[str, Stamps]) -> Steps[bool]:
        """Return False if a file has changed meanwhile."""
        changes = rules.unless_wiped((yield from self._ask(STAGE, Nothing())))
        if (yield from self._ask(LOOK, Nothing())) != quiet:
            return False
        self._seen = quiet  # Even if the snapshot fails, the same files are not tried again.
        gone = (set(self._hosts) - changes.keys()) & rules.writers(self._snapshot)
        if reason := rules.doubt(self._snapshot, changes, gone=gone, cut_short=False):
            raise WiretrainError(reason)
        next_id = [*self._plan["epoch"], self._snapshot["id"][-1] + 1]
        yield from self._keep(rules.merge(self._snapshot, changes, id=next_id), changes)
        return True

    def _keep(self, snapshot: Snapshot, changes: Mapping[str, Changes]) -> Steps[None]:
        seen = {
            host: {name: stamp for name, stamp in each["stamps"].items() if name not in each["broken"]}
            for host, each in changes.items()
        }
        try:
            yield from self._ask(KEEP, Keep(snapshot=snapshot, seen=seen))
        except WiretrainError:
            # A node that has kept it will not offer its files again, so the next one must build on it.
            self._snapshot = self._newest((yield from self._ask(STATE, Nothing())))
            raise
        self._snapshot = snapshot
        if files := snapshot["files"]:
            size = sum(entry["stamp"][0] for entry in files.values())
            newest = max(files, key=lambda name: files[name]["stamp"][1])
            self._say(f"every node holds {len(files)} file(s), {size / 1e6:.1f} MB; the newest is {newest}")

    def _newest(self, states: Mapping[str, State]) -> Snapshot:
        kept = (snapshot for state in states.values() for snapshot in state["snapshots"])
        return max([self._snapshot, *kept], key=lambda snapshot: snapshot["id"])

    def _ask(
        self, operation: Operation[Q, A], request: Q, hosts: list[str] | None = None
    ) -> Steps[dict[str, A]]:
        answers: dict[str, A] = yield Round(operation, request, self._hosts if hosts is None else hosts)
        return answers
