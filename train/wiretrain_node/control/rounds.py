"""Who takes part in each round of the islands. Pure: time is an argument.

A round has three stages. While it is open, islands that lack the shared weights fetch them. It then
asks the others for their updates, and they fetch those from each other. Only what has arrived is committed,
so an island that is lost midway splits no one. All the while, the islands go on training.

Nothing here is stored. A new coordinator goes on from the latest weights that an island holds.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from statistics import median

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    Island,
    Launch,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import (
    Commit,
    Credit,
    ModelVersion,
    Offer,
    SyncRequest,
    SyncResponse,
)

from . import updates

FEWEST_STEPS, MOST_STEPS = 8, 256  # In an automatic round.
EXCHANGES_A_ROUND = 3  # An update is out of date by the time that its exchange takes.
WORK_SHARE = 0.03
BUSY_PAUSE, LONGEST_PAUSE = 0.05, 1.0
NO_CREDIT = Credit(work=0, round=0, progress=0)


@dataclass
class Round:
    name: str
    opened_at: float
    offers: dict[str, Offer] = field(default_factory=dict)  # Once they are in.
    outliers: list[str] = field(default_factory=list)
    closed_at: float = 0


class RoundCoordinator:
    def __init__(self, launch: Launch, name: str, now: float, *, term: int = 0) -> None:
        """No earlier coordinator of this launch has had this `name`."""
        self.version: ModelVersion | None = None
        self.nodes = launch["nodes"]
        self.expected: Collection[str] = ()  # Each of these may hold later weights, from another coordinator.
        # The islands that will call once they have made a step, and those that may come back.
        self.awaited: Collection[str] = list(launch["nodes"])
        self.silent: Collection[str] = ()
        self._furthest, self._peak_lr = launch["islands"]["lead"], 0.0
        self._launch, self._names = launch, (f"{name}-{number}" for number in count())
        self._term, self._born = term, now
        self._last: dict[str, SyncRequest] = {}
        self._heard: dict[str, float] = {}
        self._commit: Commit | None = None
        self._round: Round | None = None
        self._initialiser: tuple[str, int] | None = None
        self._source: str | None = None
        self._admitted: set[tuple[str, int]] | None = None  # The joiners for which this round stays open.
        self._opened_at, self._versionless_at = now, math.inf
        self._exchanges: deque[float] = deque(maxlen=5)
        self._usual: dict[str, Offer] = {}
        self._dropped: Counter[str] = Counter()

    def hear(self, request: SyncRequest, now: float) -> SyncResponse:
        host = request["host"]
        self._last[host], self._heard[host] = request, now
        live = self._live(now)
        self._choose_version(live, now)
        if holders := [name for name in live if self._holds(live[name])]:
            self._versionless_at = math.inf
            self._advance(live, holders, now)
        return self._respond(request, live, now)

    def forget(self, host: str) -> None:
        """The island has ended, so no one need wait for it to fall silent."""
        self._heard.pop(host, None)

    def furthest(self) -> str | None:
        """Of the islands that hold the shared weights, or held them last."""

        def advance(host: str) -> tuple[bool, bool, int]:
            request = self._last[host]
            return self._holds(request), host == self._furthest, request["progress"]

        return max(self._last, key=advance, default=None)

    def has_merged(self, host: str) -> bool:
        """Whether the shared weights hold the work of any other island."""
        return bool(self.version and self.version["credits"].keys() - {host})

    def is_fetching(self, host: str) -> bool:
        return host in self._heard and self._joins(self._last[host])

    def standing(self, host: str, state: str) -> Island:
        last, credits = self._last.get(host), self.version["credits"] if self.version else {}
        credit = credits.get(host, NO_CREDIT)
        return Island(
            state="fetching the weights" if state == "training" and self.is_fetching(host) else state,
            steps=(last or credit)["progress"],
            steps_per_second=1 / last["step_seconds"] if last and last["step_seconds"] else None,
            share=credit["work"] / max(1, sum(each["work"] for each in credits.values())),
            last_round=credit["round"] or None,
            dropped=self._dropped[host],
        )

    def _live(self, now: float) -> dict[str, SyncRequest]:
        heard = (host for host, at in self._heard.items() if now - at < self._launch["peer_timeout"])
        return {host: self._last[host] for host in heard if not self._last[host]["rests"]}

    def _holds(self, request: SyncRequest) -> bool:
        """Whether this island has the current weights, or all that it needs to compute them."""
        if self.version is None:
            return False
        if request["model_version"] == self.version or self._initialiser == (
            request["host"],
            request["incarnation"],
        ):
            return True
        return bool(
            (commit := self._commit)
            and (request["model_version"], request["round_id"])
            == (commit["parent"], self.version["round_id"])
            and commit["weights"].keys() <= set(request["fetched"] or ())
        )

    def _joins(self, request: SyncRequest) -> bool:
        return not (request["rests"] or self._holds(request))

    def _choose_version(self, live: dict[str, SyncRequest], now: float) -> None:
        """The latest weights win. Only if no island holds any does one give its own."""
        held = [self.version if self._holds(each) else each["model_version"] for each in live.values()]
        best = max(
            filter(None, held),
            key=lambda version: (version["term"], version["round"], version == self.version),
            default=None,
        )
        if best and best != self.version:
            self._go_on_from(best, None, now)
        elif live and not best:
            self._versionless_at = min(self._versionless_at, now)
            is_late = now - self._versionless_at > self._launch["join_timeout"]
            if live.keys() >= {*self.awaited, *(() if is_late else self.silent)}:
                self._initialise(live, now)

    def _initialise(self, live: dict[str, SyncRequest], now: float) -> None:
        """Prefer the island that gave the last result. One that was cut off may have more steps."""
        host = max(
            sorted(live), key=lambda h: (live[h]["has_resumed"], h == self._furthest, live[h]["progress"])
        )
        self._term = 0  # Otherwise these weights would outrank the trained ones of an island that comes back.
        self._go_on_from(ModelVersion(term=0, round=0, round_id=next(self._names), credits={}), None, now)
        self._initialiser = host, live[host]["incarnation"]

    def _go_on_from(self, version: ModelVersion, commit: Commit | None, now: float) -> None:
        self.version, self._commit = version, commit
        self._round = self._initialiser = self._source = self._admitted = None
        if commit is None:
            self._opened_at = now

    def _advance(self, live: dict[str, SyncRequest], holders: list[str], now: float) -> None:
        current = self._round
        if current is None:
            self._keep_open(live, holders, now)
        elif not current.offers:
            self._collect(current, {host: live[host] for host in holders}, now)
        elif all(live[h]["round_id"] == current.name and live[h]["fetched"] is not None for h in holders):
            self._conclude(current, {host: set(live[host]["fetched"] or ()) for host in holders}, now)

    def _keep_open(self, live: dict[str, SyncRequest], holders: list[str], now: float) -> None:
        """Only those that came in time hold up the round, so an island that keeps dying cannot."""
        assert self.version
        joiners = {(host, each["incarnation"]) for host, each in live.items() if host not in holders}
        is_due = now >= self._due_at(live) and self._is_quorate(live)
        if self._admitted is None or not is_due:
            self._admitted = joiners
        if not joiners:
            self._source = None
        elif self._source not in holders:
            self._source = holders[self.version["round"] % len(holders)]
        is_held = any(live[host]["missed"] != self.version for host, _ in joiners & self._admitted)
        is_new = now - self._born < self._launch["peer_timeout"]
        is_held |= is_new and any(host not in self._last for host in self.expected)
        if is_due and not is_held and all(live[host]["model_version"] == self.version for host in holders):
            self._round, self._opened_at, self._source = Round(next(self._names), now), now, None

    def _collect(self, current: Round, holders: dict[str, SyncRequest], now: float) -> None:
        """An island makes its offer after its next step. One that is evaluating is not waited for."""
        offers = {h: p["offer"] for h, p in holders.items() if p["offer"] and p["round_id"] == current.name}
        for host in holders.keys() - offers.keys():
            work = self._usual[host]["seconds"] if host in self._usual else LONGEST_PAUSE
            if now - current.opened_at < 2 * (LONGEST_PAUSE + holders[host]["step_seconds"] + work):
                return
        if offers:
            outliers = updates.outliers(offers, self._usual, self._peak_lr)
            current.offers, current.outliers, current.closed_at = offers, outliers, now
        else:
            self._round = self._admitted = None

    def _conclude(self, current: Round, fetched: dict[str, set[str]], now: float) -> None:
        """Use what all have fetched. If that is nothing, those that lack the most fall behind."""
        assert self.version
        arrived = set.intersection(*fetched.values()) or max(fetched.values(), key=len)
        used = {h: offer for h, offer in current.offers.items() if h in arrived and h not in current.outliers}
        workers = {host: self.nodes[host]["procs"] for host in used}
        furthest = max(current.offers, key=lambda host: (host in used, current.offers[host]["progress"]))
        commit = Commit(
            parent=self.version,
            weights=updates.weights(used, workers, used[furthest]) if used else {},
            outliers=current.outliers,
        )
        number, credits = self.version["round"] + 1, dict(self.version["credits"])
        for host, offer in used.items():
            work = credits.get(host, NO_CREDIT)["work"] + workers[host] * offer["steps"]
            credits[host] = Credit(work=work, round=number, progress=offer["progress"])
        version = ModelVersion(
            term=max(self._term, self.version["term"]), round=number, round_id=current.name, credits=credits
        )
        self._usual.update(used)
        self._furthest = furthest if used else self._furthest
        self._peak_lr = max([self._peak_lr, *(offer["lr"] for offer in used.values())])
        self._dropped.update(current.outliers)
        self._exchanges.append(now - current.closed_at)
        self._go_on_from(version, commit, now)

    def _due_at(self, live: dict[str, SyncRequest]) -> float:
        step = min(filter(None, (each["step_seconds"] for each in live.values())), default=LONGEST_PAUSE)
        if any(each["is_ending"] for each in live.values()):
            return self._opened_at + step
        if every := self._launch["islands"]["every"]:
            return self._opened_at + every * step
        work = max((self._usual[host]["seconds"] for host in live if host in self._usual), default=0)
        exchange = median(self._exchanges or [0])
        # Short at first, when a GPU's warm-up would pass for the usual work, and the job may be short too.
        most = min(MOST_STEPS, max(each["progress"] for each in live.values()) // 2 if live else 0)
        needed = min(most * step, max(EXCHANGES_A_ROUND * exchange, work / WORK_SHARE))
        return self._opened_at + max(FEWEST_STEPS * step, needed)

    def _is_quorate(self, live: dict[str, SyncRequest]) -> bool:
        return sum(map(self._holds, live.values())) >= (self._launch["min_nodes"] or 1)

    def _respond(self, request: SyncRequest, live: dict[str, SyncRequest], now: float) -> SyncResponse:
        nodes, current, holds = self.nodes, self._round, self._holds(request)
        source = (
            self._source if self._source in live and live[self._source]["serves"] == self.version else None
        )
        sources = (
            [h for h in current.offers if h in self._heard and h not in current.outliers] if current else []
        )
        is_busy = (current or self._source) and not request["rests"]
        pause = min(LONGEST_PAUSE, max(BUSY_PAUSE, self._due_at(live) - now))
        return SyncResponse(
            model_version=self.version,
            commit=self._commit,
            is_behind=not holds,
            is_quorate=self._is_quorate(live),
            initialises=self._initialiser == (request["host"], request["incarnation"]),
            serves_state=self._source == request["host"],
            state_source=nodes[source]["address"] if source and self._joins(request) else None,
            round_id=current.name if current else None,
            contributors={h: nodes[h]["address"] for h in sources} if current and current.offers else None,
            pause=BUSY_PAUSE if is_busy else LONGEST_PAUSE if request["rests"] else pause,
        )
