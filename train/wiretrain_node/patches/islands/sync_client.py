"""An island's part in the rounds, on two threads of its own: one calls the convener, and one does as told."""

from __future__ import annotations

import json
import math
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from torch import Tensor

from ..events import say, tell
from . import duties
from .outer_state import Ledger
from .tensor_store import Shelf

if TYPE_CHECKING:
    from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import (
        Guidance,
        Offer,
        Terms,
    )

RETRY_SECONDS, PARTING_SECONDS = 0.5, 5
# After so many rounds without a step, fetching the weights anew costs less than following further.
ROUNDS_BEFORE_REST = 4
WILD_ROUNDS = UNUSED_ROUNDS = 3
STUCK = 3  # Times the patience, for which its GPU may take over an update.


class Envoy:
    def __init__(self, ledger: Ledger, terms: Terms, facts: Callable[[], dict[str, object]]) -> None:
        """`facts` gives what only the thread that trains knows of a Presence."""
        self.stock = duties.empty()  # Replaced and never changed, so that any thread may read it.
        self.guidance: Guidance | None = None
        self.lock = threading.Lock()  # Around each change of the ledger or the stock.
        self.stepless_rounds = self.unshared_steps = self.wild_rounds = self._unused_rounds = 0
        self.at_work_since = math.inf  # While the thread that trains has the lock.
        self._ledger, self._terms, self._facts, self._host = ledger, terms, facts, terms["host"]
        self._shelf = Shelf(terms["address"], terms["patience"])
        self._codes: dict[str, Tensor] = {}  # Of the ballot in the stock.
        self._heard_at, self._is_parting, self._has_contributed = 0.0, False, False
        self._news, self._orders = threading.Event(), threading.Event()
        self._threads = [
            threading.Thread(target=self._guarded, args=(loop,), name="islands", daemon=True)
            for loop in (self._keep_calling, self._keep_working)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def part(self) -> None:
        """A thread that Python ends inside a call to torch aborts the process."""
        self._is_parting = True
        self._news.set()
        self._orders.set()
        calling, working = self._threads
        working.join()
        deadline = time.monotonic() + PARTING_SECONDS
        for thread in (calling, *self._shelf.downloads):
            thread.join(max(0, deadline - time.monotonic()))

    @property
    def is_in_touch(self) -> bool:
        return self.guidance is not None and time.monotonic() - self._heard_at < self._terms["patience"]

    @property
    def is_in_step(self) -> bool:
        is_heard = self.is_in_touch and self._unused_rounds < UNUSED_ROUNDS
        return bool(is_heard and self.guidance and duties.is_in_step(self.stock, self.guidance))

    def offer(self, codes: Tensor, offer: Offer) -> None:
        """Under the lock."""
        self._shelf.put("update", f"update/{self.stock['ballot']}", codes)
        self._codes, self.stock = {self._host: codes}, {**self.stock, "offer": offer}
        self._news.set()

    def _guarded(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception as error:  # Or the island would train alone, and no one would know.
            traceback.print_exc()
            tell(problem=f"its part in the rounds has failed: {error!r}")

    def _keep_calling(self) -> None:
        """Apart from the transfers, so that a slow one never looks like a loss."""
        while True:
            self._news.clear()
            is_last, pause = self._is_parting, RETRY_SECONDS
            terms, asked_at = self._terms, time.monotonic()
            is_stuck = asked_at - self.at_work_since > STUCK * terms["patience"]
            rests = is_last or is_stuck or self.stepless_rounds >= ROUNDS_BEFORE_REST
            who = {"launch": terms["launch"], "host": self._host, "life": terms["life"], "rests": rests}
            presence = {**terms["envelope"], **who, **self.stock, **self._facts()}
            with suppress(OSError, ValueError):
                with socket.create_connection(
                    ("127.0.0.1", terms["port"]), terms["patience"] / 2
                ) as connection:
                    connection.sendall(json.dumps(presence).encode() + b"\n")
                    with connection.makefile("rb") as replies:
                        answer = json.loads(replies.readline())
                if "refused" not in answer:
                    self.guidance, self._heard_at, pause = answer, asked_at, answer["pause"]
                    self._orders.set()
            if is_last:
                return
            self._news.wait(pause)

    def _keep_working(self) -> None:
        while self._orders.wait() and not self._is_parting:
            self._orders.clear()
            if (guidance := self.guidance) and (duty := duties.next_duty(self.stock, guidance)):
                getattr(self, f"_{duty}")(guidance)
                self._news.set()

    def _found(self, guidance: Guidance) -> None:
        with self.lock:  # The model stands still, as the island has no head.
            self._ledger.found()
            self.stock = {**duties.empty(), "head": guidance["head"]}

    def _apply(self, guidance: Guidance) -> None:
        commit, offer = guidance["commit"], self.stock["offer"]
        assert commit
        with self.lock:
            if commit["weights"]:
                self._ledger.step(self._codes, commit["weights"], self._host, commit["progress"])
            if self._host in commit["wild"]:
                self._ledger.replaces, self.unshared_steps = True, 0
                self.wild_rounds += 1
                tell(warning="its weights moved far more than usual in a round. That update was dropped.")
            elif offer and self._host in commit["weights"]:
                self.unshared_steps, self.wild_rounds = self.unshared_steps - offer["steps"], 0
                if not self._has_contributed:
                    say(f"this island's work is shared from round {commit['parent']['round'] + 1} on.")
                self._has_contributed = True
            if offer:
                self._unused_rounds = 0 if self._host in commit["weights"] else self._unused_rounds + 1
                if self._unused_rounds == UNUSED_ROUNDS and not self.wild_rounds:
                    tell(warning="its updates do not reach all islands, and so go unused. Run doctor.yml.")
            self.stepless_rounds += 1
            self._codes, self.stock = {}, {**self.stock, "head": guidance["head"]}
        if self.wild_rounds >= WILD_ROUNDS:
            tell(
                problem=f"its updates were wild in {WILD_ROUNDS} rounds in a row. Check its data and its GPU."
            )

    def _borrow(self, guidance: Guidance) -> None:
        head, lender = guidance["head"], guidance["lender"]
        assert head
        assert lender

        def is_wanted(_: str) -> bool:
            return not self._is_parting and bool(self.guidance and self.guidance["lender"] == lender)

        name, blank = f"state/{head['ballot']}", self._ledger.blank_state()
        fetched = self._shelf.fetch({"lender": lender}, name, blank, is_wanted)
        with self.lock:
            if fetched:
                self._ledger.take(fetched["lender"])
                self.stock, self.unshared_steps = {**duties.empty(), "head": head}, 0
                self._has_contributed = False
                say(f"this island has taken the shared weights of round {head['round']}.")
            else:
                self.stock = {**self.stock, "missed": head}
        if not fetched:
            time.sleep(RETRY_SECONDS)

    def _lend(self, guidance: Guidance) -> None:
        assert guidance["head"]
        with self.lock:
            self._shelf.put("state", f"state/{guidance['head']['ballot']}", self._ledger.state)
            self.stock = {**self.stock, "lends": guidance["head"]}

    def _unlend(self, _: Guidance) -> None:
        with self.lock:
            self._shelf.clear("state")
            self.stock = {**self.stock, "lends": None}

    def _enter(self, guidance: Guidance) -> None:
        with self.lock:
            self._codes = {}
            self.stock = {**self.stock, "ballot": guidance["ballot"], "offer": None, "fetched": None}

    def _fetch(self, guidance: Guidance) -> None:
        def is_wanted(host: str) -> bool:
            now = self.guidance or guidance
            is_current = now["ballot"] == guidance["ballot"] and host in (now["contributors"] or ())
            return is_current and not self._is_parting

        others = {host: at for host, at in (guidance["contributors"] or {}).items() if host != self._host}
        fetched = self._shelf.fetch(
            others, f"update/{guidance['ballot']}", self._ledger.blank_codes(), is_wanted
        )
        with self.lock:
            self._codes.update(fetched)
            self.stock = {**self.stock, "fetched": list(self._codes)}
