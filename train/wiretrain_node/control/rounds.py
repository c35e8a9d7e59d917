"""Who takes part in each round of the islands. Pure: time is an argument.

A round has three stages. While it is open, islands that lack the shared weights fetch them. A ballot then
asks the others for their updates, and they fetch those from each other. Only what has arrived is committed,
so an island that is lost midway splits no one. All the while, the islands go on training.

Nothing here is stored. A new convener goes on from the latest weights that an island holds.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from statistics import median

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    Failure,
    Island,
    Launch,
    blame,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import (
    Commit,
    Credit,
    Guidance,
    Head,
    Offer,
    Presence,
)

from . import updates

FEWEST_STEPS = 8
EXCHANGES_A_ROUND = 3  # An update is out of date by the time that its exchange takes.
WORK_SHARE = 0.03
BUSY_PAUSE, LONGEST_PAUSE = 0.05, 1.0
NO_CREDIT = Credit(work=0, round=0, progress=0)
SAME_BATCHES = (
    "these islands read the same batches, as the script is rank 0 on each. Put $WIRETRAIN_ISLAND into its "
    "batches' seed or its shard. If that is meant, set WIRETRAIN_SAME_BATCHES=1 in job_env."
)


@dataclass
class Ballot:
    name: str
    opened_at: float
    offers: dict[str, Offer] = field(default_factory=dict)  # Once they are in.
    wild: list[str] = field(default_factory=list)
    closed_at: float = 0


class RoundCoordinator:
    def __init__(self, launch: Launch, name: str, now: float, *, term: int = 0) -> None:
        """No earlier convener of this launch has had this `name`."""
        self.head: Head | None = None
        self.nodes = launch["nodes"]
        self.expected: Collection[str] = ()  # Each of these may hold later weights, from another convener.
        # The islands that will call once they have made a step, and those that may come back.
        self.awaited: Collection[str] = list(launch["nodes"])
        self.silent: Collection[str] = ()
        self._lead, self._peak_lr = launch["islands"]["lead"], 0.0
        self._launch, self._names = launch, (f"{name}-{number}" for number in count())
        self._term, self._born = term, now
        self._last: dict[str, Presence] = {}
        self._heard: dict[str, float] = {}
        self._commit: Commit | None = None
        self._ballot: Ballot | None = None
        self._founder: tuple[str, int] | None = None
        self._lender: str | None = None
        self._admitted: set[tuple[str, int]] | None = None  # The joiners for which this round stays open.
        self._opened_at, self._headless_at = now, math.inf
        self._exchanges: deque[float] = deque(maxlen=5)
        self._usual: dict[str, Offer] = {}
        self._dropped: Counter[str] = Counter()

    def hear(self, presence: Presence, now: float) -> Guidance:
        host = presence["host"]
        self._last[host], self._heard[host] = presence, now
        live = self._live(now)
        self._choose_head(live, now)
        if holders := [name for name in live if self._holds(live[name])]:
            self._headless_at = math.inf
            self._advance(live, holders, now)
        return self._guide(presence, live, now)

    def forget(self, host: str) -> None:
        """The island has ended, so no one need wait for it to fall silent."""
        self._heard.pop(host, None)

    def problem(self) -> Failure | None:
        """What no round can put right."""
        models: dict[str, str] = {}
        batches: dict[str, list[str]] = {}
        for host, presence in self._last.items():
            models.setdefault(presence["model"], host)
            if presence["batches"]:
                batches.setdefault(presence["batches"], []).append(host)
        if len(models) > 1:
            first, other, *_ = models.values()
            return blame(other, f"its model has other shapes or types than that of {first}.")
        same = next((sorted(hosts) for hosts in batches.values() if len(hosts) > 1), None)
        return blame(same[0], f"{listed(same)}: {SAME_BATCHES}") if same else None

    def furthest(self) -> str | None:
        """Of the islands that hold the shared weights, or held them last."""

        def advance(host: str) -> tuple[bool, bool, int]:
            presence = self._last[host]
            return self._holds(presence), host == self._lead, presence["progress"]

        return max(self._last, key=advance, default=None)

    def has_merged(self, host: str) -> bool:
        """Whether the shared weights hold the work of any other island."""
        return bool(self.head and self.head["credits"].keys() - {host})

    def is_fetching(self, host: str) -> bool:
        return host in self._heard and self._joins(self._last[host])

    def standing(self, host: str, state: str) -> Island:
        last, credits = self._last.get(host), self.head["credits"] if self.head else {}
        credit = credits.get(host, NO_CREDIT)
        return Island(
            state="fetching the weights" if state == "training" and self.is_fetching(host) else state,
            steps=(last or credit)["progress"],
            steps_per_second=1 / last["step_seconds"] if last and last["step_seconds"] else None,
            share=credit["work"] / max(1, sum(each["work"] for each in credits.values())),
            last_round=credit["round"] or None,
            dropped=self._dropped[host],
        )

    def _live(self, now: float) -> dict[str, Presence]:
        heard = (host for host, at in self._heard.items() if now - at < self._launch["peer_timeout"])
        return {host: self._last[host] for host in heard if not self._last[host]["rests"]}

    def _holds(self, presence: Presence) -> bool:
        """The head, or all that it takes to work it out."""
        if self.head is None:
            return False
        if presence["head"] == self.head or self._founder == (presence["host"], presence["life"]):
            return True
        return bool(
            (commit := self._commit)
            and (presence["head"], presence["ballot"]) == (commit["parent"], self.head["ballot"])
            and commit["weights"].keys() <= set(presence["fetched"] or ())
        )

    def _joins(self, presence: Presence) -> bool:
        return not (presence["rests"] or self._holds(presence))

    def _choose_head(self, live: dict[str, Presence], now: float) -> None:
        """The latest weights win. Only if no island holds any does one give its own."""
        held = [self.head if self._holds(each) else each["head"] for each in live.values()]
        best = max(
            filter(None, held),
            key=lambda head: (head["term"], head["round"], head == self.head),
            default=None,
        )
        if best and best != self.head:
            self._go_on_from(best, None, now)
        elif live and not best:
            self._headless_at = min(self._headless_at, now)
            is_late = now - self._headless_at > self._launch["join_timeout"]
            if live.keys() >= {*self.awaited, *(() if is_late else self.silent)}:
                self._found(live, now)

    def _found(self, live: dict[str, Presence], now: float) -> None:
        """An island that was lost early, or cut off, may have more steps than the one that led last."""
        founder = max(
            sorted(live), key=lambda h: (live[h]["has_resumed"], h == self._lead, live[h]["progress"])
        )
        self._term = 0  # Or these weights would outrank the trained ones of an island that comes back.
        self._go_on_from(Head(term=0, round=0, ballot=next(self._names), credits={}), None, now)
        self._founder = founder, live[founder]["life"]

    def _go_on_from(self, head: Head, commit: Commit | None, now: float) -> None:
        self.head, self._commit = head, commit
        self._ballot = self._founder = self._lender = self._admitted = None
        if commit is None:
            self._opened_at = now

    def _advance(self, live: dict[str, Presence], holders: list[str], now: float) -> None:
        ballot = self._ballot
        if ballot is None:
            self._keep_open(live, holders, now)
        elif not ballot.offers:
            self._collect(ballot, {host: live[host] for host in holders}, now)
        elif all(live[h]["ballot"] == ballot.name and live[h]["fetched"] is not None for h in holders):
            self._conclude(ballot, {host: set(live[host]["fetched"] or ()) for host in holders}, now)

    def _keep_open(self, live: dict[str, Presence], holders: list[str], now: float) -> None:
        """Only those that came in time hold up the ballot, so an island that keeps dying cannot."""
        assert self.head
        joiners = {(host, each["life"]) for host, each in live.items() if host not in holders}
        is_due = now >= self._due_at(live) and self._is_quorate(live)
        if self._admitted is None or not is_due:
            self._admitted = joiners
        if not joiners:
            self._lender = None
        elif self._lender not in holders:
            self._lender = holders[self.head["round"] % len(holders)]
        is_held = any(live[host]["missed"] != self.head for host, _ in joiners & self._admitted)
        is_held |= now - self._born < self._launch["peer_timeout"] and not self._last.keys() >= {
            *self.expected
        }
        if is_due and not is_held and all(live[host]["head"] == self.head for host in holders):
            self._ballot, self._opened_at, self._lender = Ballot(next(self._names), now), now, None

    def _collect(self, ballot: Ballot, holders: dict[str, Presence], now: float) -> None:
        """An island makes its offer after its next step. One that is evaluating is not waited for."""
        offers = {h: p["offer"] for h, p in holders.items() if p["offer"] and p["ballot"] == ballot.name}
        for host in holders.keys() - offers.keys():
            work = self._usual[host]["seconds"] if host in self._usual else LONGEST_PAUSE
            if now - ballot.opened_at < 2 * (LONGEST_PAUSE + holders[host]["step_seconds"] + work):
                return
        if offers:
            wild = updates.wild(offers, self._usual, self._peak_lr)
            ballot.offers, ballot.wild, ballot.closed_at = offers, wild, now
        else:
            self._ballot = self._admitted = None

    def _conclude(self, ballot: Ballot, fetched: dict[str, set[str]], now: float) -> None:
        """Use what all have fetched. If that is nothing, those that lack the most fall behind."""
        assert self.head
        arrived = set.intersection(*fetched.values()) or max(fetched.values(), key=len)
        used = {h: offer for h, offer in ballot.offers.items() if h in arrived and h not in ballot.wild}
        workers = {host: self.nodes[host]["procs"] for host in used}
        lead = max(ballot.offers, key=lambda host: (host in used, ballot.offers[host]["progress"]))
        commit = Commit(
            parent=self.head,
            weights=updates.weights(used, workers, used[lead]) if used else {},
            wild=ballot.wild,
            progress=ballot.offers[lead]["progress"],
        )
        number, credits = self.head["round"] + 1, dict(self.head["credits"])
        for host, offer in used.items():
            work = credits.get(host, NO_CREDIT)["work"] + workers[host] * offer["steps"]
            credits[host] = Credit(work=work, round=number, progress=offer["progress"])
        head = Head(
            term=max(self._term, self.head["term"]), round=number, ballot=ballot.name, credits=credits
        )
        self._usual.update(used)
        self._lead = lead if used else self._lead
        self._peak_lr = max([self._peak_lr, *(offer["lr"] for offer in used.values())])
        self._dropped.update(ballot.wild)
        self._exchanges.append(now - ballot.closed_at)
        self._go_on_from(head, commit, now)

    def _due_at(self, live: dict[str, Presence]) -> float:
        step = min(filter(None, (each["step_seconds"] for each in live.values())), default=LONGEST_PAUSE)
        if every := self._launch["islands"]["every"]:
            return self._opened_at + every * step
        work = max((self._usual[host]["seconds"] for host in live if host in self._usual), default=0)
        exchange = median(self._exchanges or [0])
        return self._opened_at + max(FEWEST_STEPS * step, EXCHANGES_A_ROUND * exchange, work / WORK_SHARE)

    def _is_quorate(self, live: dict[str, Presence]) -> bool:
        return sum(map(self._holds, live.values())) >= (self._launch["min_nodes"] or 1)

    def _guide(self, presence: Presence, live: dict[str, Presence], now: float) -> Guidance:
        nodes, ballot, holds = self.nodes, self._ballot, self._holds(presence)
        lender = self._lender if self._lender in live and live[self._lender]["lends"] == self.head else None
        sources = [h for h in ballot.offers if h in self._heard and h not in ballot.wild] if ballot else []
        is_busy = (ballot or self._lender) and not presence["rests"]
        pause = min(LONGEST_PAUSE, max(BUSY_PAUSE, self._due_at(live) - now))
        return Guidance(
            head=self.head,
            commit=self._commit,
            is_behind=not holds,
            is_quorate=self._is_quorate(live),
            founds=self._founder == (presence["host"], presence["life"]),
            lends=self._lender == presence["host"],
            lender=nodes[lender]["address"] if lender and self._joins(presence) else None,
            ballot=ballot.name if ballot else None,
            contributors={h: nodes[h]["address"] for h in sources} if ballot and ballot.offers else None,
            pause=BUSY_PAUSE if is_busy else LONGEST_PAUSE if presence["rests"] else pause,
        )
