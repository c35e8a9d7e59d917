"""Decides when the fleet takes a snapshot, and which one it resumes from.

A snapshot covers all nodes' folders, as they were between the same two saves. The methods are generators:
each yields the requests that it wants sent, and is given the answers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TypeVar, Union

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError, listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import A, Call, Empty, Q
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import (
    COPY,
    KEEP,
    OFFER,
    PING,
    RESTORE,
    STATE,
    TIDY,
    Asked,
    Copy,
    Keep,
    Plan,
    Restore,
    Tidy,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import (
    RESULT_ATTEMPT,
    File,
    Snapshot,
    State,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import Event

from . import choices, rules
from .choices import Candidate, Choice, Offers
from .journal import is_stored
from .layouts import checkpoint_files, holds_weights, is_of_a_save
from .watcher import UNEVEN_SECONDS

PATIENCE_SECONDS = 30  # A save that differs from the one before it is taken after so long, as are mere notes.
RETRY_SECONDS = 10
MOST_CHOICES = 4
POLL_SECONDS, START_SECONDS = 0.1, 60
WATCH_POLLS = 3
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
    def __init__(
        self,
        plan: Plan,
        *,
        now: Callable[[], float],
        say: Callable[[str], None],
        tell: Callable[[Event], None],
    ) -> None:
        """`say` is for the log, and `tell` for the supervisor."""
        self._plan, self._hosts = plan, list(plan["addresses"])
        self._now, self._say, self._tell = now, say, tell
        self._held = Snapshot(id=[0], files={})  # By every node.
        self._count = 0
        self._judged: object = None  # What the nodes offered when a snapshot was last tried.
        self._news_at = self._doubted_at = math.inf  # Since when they offer more than is held.
        self._again_at = -math.inf  # After a failure.
        self._complaint: str | None = None

    def run(self, ending: Callable[[], Ending | None]) -> Steps[None]:
        """A whole attempt. Raises ReplicaFailed if the checkpoint cannot be restored."""
        deadline, pause = self._now() + START_SECONDS, poll_pause(len(self._hosts))
        while not (yield from self._all_answer()) and self._now() < deadline:
            yield Pause(pause)
        yield from self.restore()
        # It keeps watching while other nodes still save, as the grace of a stop may end before they do.
        while (end := ending()) is None or (yield from self._others_train()):
            yield Pause(pause if end else pause * WATCH_POLLS)
            yield from self.watch()
        yield from self.finish(end)

    def restore(self) -> Steps[None]:
        """Give every node the newest whole checkpoint."""
        states = yield from self._ask(STATE, Empty())
        old, last = _newest(states), max(states.values(), key=lambda state: state["epoch"])
        # If the snapshot has come from hosts that trained later, these folders are behind it.
        is_behind = bool(last["epoch"]) and last["epoch"] < old["id"][:2]
        members = last["members"] or self._hosts
        current = [
            host
            for host in members
            if host in states and states[host]["epoch"] == last["epoch"]
            if not (states[host]["restoring"] or is_behind)
        ]
        offers = yield from self._ask(OFFER, Asked(stored=True, present=True), current)
        old = old if old["id"][:2] == last["epoch"] else {**old, "cuts": {}}
        snapshot, gone = self._salvage(old, offers, members) if last["epoch"] else (_adopt(old, offers), {})
        if seed := next((state["seed"] for state in states.values() if "seed" in state), None):
            if own := [n for n in checkpoint_files(snapshot) if holds_weights(n) or n in seed["files"]]:
                self._tell(Event(warning=f"job_resume_from is not used, as the nodes hold {listed(own)}."))
            else:
                snapshot = choices.with_files(snapshot, snapshot["files"] | seed["files"])
        yield from self._keep({**snapshot, "cuts": {}})
        yield from self._ask(RESTORE, Restore(current=current, gone=gone))

    def watch(self) -> Steps[None]:
        if self._now() < self._again_at:
            return
        try:
            offers = yield from self._ask(OFFER, Asked(stored=False, present=False))
            cuts = rules.between(offers, self._held["cuts"], rules.last_cuts(offers))
            if not (news := [cut for each in cuts.values() for cut in each]):
                return
            self._news_at = min(self._news_at, self._now())
            is_due = self._now() - self._news_at >= PATIENCE_SECONDS or any(
                cut["deleted"] or cut["moves"] or any(is_of_a_save(*item) for item in cut["written"].items())
                for cut in news
            )
            offer = (self._choices(offers), self._now() - self._doubted_at >= PATIENCE_SECONDS)
            if is_due and offer[0] and offer != self._judged:
                self._judged = offer
                yield from self._take(trusts=offer[1])
        except ReplicaFailed as error:
            self._judged, self._again_at = None, self._now() + RETRY_SECONDS
            if self._news_at < math.inf:
                self._complain(f"cannot take a snapshot, so the last one stays: {error}")

    def finish(self, ending: Ending) -> Steps[None]:
        """Copy the last save, now that the workers have ended."""
        try:
            yield from self._take(trusts=not ending.cut_short)
            if self._plan["islands"] is not None and not ending.cut_short:
                result = [self._plan["epoch"][0], RESULT_ATTEMPT, ending.term]
                yield from self._ask(KEEP, Keep(snapshot={**self._held, "id": result}))
                yield from self._copy({**self._held, "id": result})
        except ReplicaFailed as error:
            if (yield from self._may_have_saved()):
                warning = f"the last save may be only on the host that wrote it. It was not copied: {error}"
                self._tell(Event(warning=warning))

    def _salvage(
        self, old: Snapshot, offers: Offers, members: list[str]
    ) -> tuple[Snapshot, dict[str, list[list[int]]]]:
        """The last whole save of the attempt before. Each offer ends with a cut that has no evidence."""
        rests = {host: offer["cuts"][-1] for host, offer in offers.items()}
        cut: Offers = {host: {**offer, "cuts": offer["cuts"][:-1]} for host, offer in offers.items()}
        has_ended = all(offer["cuts"][-1]["evidence"] == "end" for offer in cut.values())
        trusts = has_ended or not self._plan["cut_short"]
        has_stepped = choices.any_steps(offers) or old.get("has_stepped", False)
        found = [Choice(rules.last_cuts(offers), has_ended)] * bool(offers and (has_ended or not has_stepped))
        writers = [host for host, offer in cut.items() if any(each["written"] for each in offer["cuts"])]
        found += islice(
            choices.of_offers(old, cut, takes_last=not has_stepped and len(writers) < 2), MOST_CHOICES
        )
        taken, objection = _first(old, offers, found, members, trusts=trusts)
        if objection:
            self._say(f"leaving out the last save: {objection}")
        snapshot = taken.snapshot if taken else {**old, "has_stepped": has_stepped}
        whole = {n: e for rest in rests.values() for n, e in rest["written"].items() if e.get("stands_alone")}
        snapshot = choices.with_files(snapshot, snapshot["files"] | whole)
        if snapshot["newest"]:  # The job resumes from these, whatever it does later.
            saved = {name: _not_early(snapshot["files"][name]) for name in checkpoint_files(snapshot)}
            snapshot["files"] = snapshot["files"] | saved
        return snapshot, taken.merged.gone if taken else {}

    def _choices(self, offers: Offers) -> list[Choice]:
        """Hosts that count their steps differently, or no longer at all, are judged as if none made steps."""
        is_stepless = not (choices.any_steps(offers) or self._held.get("has_stepped"))
        has_waited = self._now() - self._news_at >= UNEVEN_SECONDS
        takes_last = (is_stepless or has_waited) and all(offer["is_at_cut"] for offer in offers.values())
        return list(islice(choices.of_offers(self._held, offers, takes_last=takes_last), MOST_CHOICES))

    def _take(self, *, trusts: bool) -> Steps[None]:
        offers = yield from self._ask(OFFER, Asked(stored=True, present=False))
        taken, objection = _first(self._held, offers, self._choices(offers), self._hosts, trusts=trusts)
        if objection:
            self._doubted_at = min(self._doubted_at, self._now())
            self._complain(f"not copying the last save yet: {objection}")
        if taken:
            yield from self._keep(taken.snapshot)
            self._news_at = self._doubted_at = math.inf
            yield from self._ask(TIDY, Tidy(gone=taken.merged.gone))
            if (
                any(offer["trains"] for offer in offers.values())
                or offers[self._hosts[0]]["cuts"][-1]["evidence"] != "end"
            ):
                yield from self._copy(self._held)

    def _keep(self, snapshot: Snapshot) -> Steps[None]:
        """After a failure some nodes may have kept it, so no id is used twice."""
        snapshot, self._count = {**snapshot, "id": [*self._plan["epoch"], self._count]}, self._count + 1
        yield from self._ask(KEEP, Keep(snapshot=snapshot))
        before, self._held, files = self._held["files"], snapshot, snapshot["files"]
        if any(before.get(name) != files[name] for name in checkpoint_files(snapshot)):
            size = sum(entry["stamp"][0] for entry in files.values()) / 1e6
            self._say(
                f"every node holds {len(files)} file(s), {size:.1f} MB; the newest is {snapshot['newest']}"
            )

    def _copy(self, snapshot: Snapshot) -> Steps[None]:
        """An island is a world of one host, so it gives its snapshots to the next island that answers."""
        host, failure = self._plan["host"], None
        request = Copy(snapshot=snapshot, host=host, address=self._plan["addresses"][host])
        for other in (self._plan["islands"] or ()) if snapshot["newest"] else ():
            try:
                while not (yield from self._ask(COPY, request, [other]))[other]["is_done"]:
                    pass
            except ReplicaFailed as error:
                failure = error
            else:
                self._say(f"{other} holds a copy of {snapshot['newest']}")
                return
        if failure and snapshot["id"][1] == RESULT_ATTEMPT:
            raise failure
        if failure:
            self._complain(f"no other island has taken a copy: {failure}")

    def _others_train(self) -> Steps[bool]:
        """Whether workers on any node may still be saving. If a node does not answer, `finish` says so."""
        with suppress(ReplicaFailed):
            offers = yield from self._ask(OFFER, Asked(stored=False, present=False))
            return any(offer["trains"] for offer in offers.values())
        return False

    def _may_have_saved(self) -> Steps[bool]:
        """By the last that all nodes have offered, and by this node's folder."""
        host = self._plan["host"]
        with suppress(ReplicaFailed):
            cuts = (yield from self._ask(OFFER, Asked(stored=False, present=True), [host]))[host]["cuts"]
            return bool(self._held["files"]) or self._news_at < math.inf or any(c["written"] for c in cuts)
        return True

    def _all_answer(self) -> Steps[bool]:
        try:
            yield from self._ask(PING, Empty())
        except ReplicaFailed as error:
            self._tell(Event(awaits=[error.host]))
            return False
        self._tell(Event(awaits=[]))
        return True

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            self._say(complaint)
        self._complaint = complaint

    def _ask(self, call: Call[Q, A], request: Q, hosts: list[str] | None = None) -> Steps[dict[str, A]]:
        answers: dict[str, A] = yield Round(call, request, self._hosts if hosts is None else hosts)
        return answers


def _first(
    old: Snapshot, offers: Offers, found: Iterable[Choice], members: list[str], *, trusts: bool
) -> tuple[Candidate | None, str | None]:
    """The first choice against which nothing speaks, and what speaks against those before it."""
    reason = None
    for choice in found:
        candidate = choices.weigh(old, offers, choice, members)
        # No wait makes up for a step that some hosts have not reached.
        is_trusted = trusts and (choice.is_proven or not choices.any_steps(offers))
        if (objection := candidate.objection(trusts=is_trusted)) is None:
            return candidate, reason
        reason = reason or objection.reason
    return None, reason


def _adopt(old: Snapshot, offers: Offers) -> Snapshot:
    """For nodes on which no attempt has run, so whatever is in their folders is as its owner wants it."""
    written = (
        item for offer in reversed(list(offers.values())) for item in offer["cuts"][-1]["written"].items()
    )
    files = {name: entry for name, entry in written if is_stored(entry) and not entry.get("is_broken")}
    return choices.with_files(old, files | old["files"])


def _not_early(entry: File) -> File:
    entry = entry.copy()
    entry.pop("is_early", None)
    return entry


def _newest(states: Mapping[str, State]) -> Snapshot:
    kept = (snapshot for state in states.values() for snapshot in state["snapshots"])
    return max(kept, key=lambda snapshot: snapshot["id"], default=Snapshot(id=[0], files={}))
