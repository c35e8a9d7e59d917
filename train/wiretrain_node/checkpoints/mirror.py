"""The mirror as a program: answers for this node's replica, and carries the snapshot coordinator's calls."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import mirrors
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import (
    LISTED_NAMES,
    WiretrainError,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Empty
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import (
    Copied,
    Copy,
    Left,
    Looked,
    Moved,
    Offer,
    Plan,
    Step,
    Wanted,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.schema import parse
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import File
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import (
    MIRROR_FINISHES,
    MIRROR_IS_CUT_SHORT,
    MIRROR_IS_WARNED,
    MIRROR_QUITS,
    Channels,
    Event,
)

from ..threads import start_vital
from ..transport import blobs, calls
from ..transport.dial import local_address
from .coordinator import (
    SILENT_SECONDS,
    Ending,
    Pause,
    ReplicaFailed,
    Round,
    SnapshotCoordinator,
    Steps,
    T,
    poll_pause,
)
from .disk import RealDisk
from .reader import PRESENT, Reader
from .replica import Replica

AWAIT_SECONDS = 2
PARALLEL_NODES = 32
TICK_SECONDS, LOOKING_SHARE = 0.5, 0.05
SIGNALS = {MIRROR_IS_WARNED, MIRROR_FINISHES, MIRROR_IS_CUT_SHORT, MIRROR_QUITS}

Answer = TypeVar("Answer")


class Mirror:
    """A copy may take any time, so it has no timeout. The supervisors end the attempt if a node is lost."""

    def __init__(self, plan: Plan, *, now: Callable[[], float] = time.monotonic) -> None:
        self._plan, self._channels = plan, Channels(Path(plan["channels"]))
        self._disk, tell = RealDisk(Path(plan["store"]), Path(plan["folder"])), self._channels.tell
        self.replica = replica = Replica(
            plan, self._disk, fetch=self._fetch, now=now, is_alive=_is_alive, say=say, tell=tell
        )
        self._reader = Reader(plan, self._disk, replica, offers=self._present_offers, store=self._store)
        self._ending: Ending | None = None
        self._has_ended, self._has_cut = threading.Event(), threading.Event()
        self._pool = ThreadPoolExecutor(PARALLEL_NODES)
        self._copies: dict[str, tuple[list[int], Future[None]]] = {}
        self.routes = routes = calls.Routes()
        routes.add(mirrors.PING, lambda _: {})
        routes.add(mirrors.STATE, replica.state)
        routes.add(mirrors.OFFER, replica.offer)
        routes.add(mirrors.KEEP, replica.keep)
        routes.add(mirrors.TIDY, replica.tidy)
        routes.add(mirrors.RESTORE, replica.restore)
        routes.add(mirrors.STORE, replica.store)
        routes.add(mirrors.COPY, self._take_copy)
        routes.add(mirrors.STEP, self._at_step)
        routes.add(mirrors.LEFT, self._left)
        routes.add(mirrors.MOVED, self._moved)
        routes.add(mirrors.APPENDS, replica.watcher.appends)
        routes.add(mirrors.NEED, self._reader.need)

    def run(self) -> None:
        """Until the supervisor says that the workers have ended, and the last save has been copied."""
        plan, tell = self._plan, self._channels.tell
        for loop in (self._hear_signals, self._keep_watching, self._keep_storing):
            start_vital(loop)
        first = next(iter(plan["addresses"]))
        if first != plan["host"]:
            self._has_ended.wait()
            while self._answers(first):
                time.sleep(poll_pause(len(plan["addresses"])))
            return
        try:
            coordinator = SnapshotCoordinator(plan, now=time.monotonic, say=self._say, tell=tell)
            self.carry_out(coordinator.run(lambda: self._ending))
        except ReplicaFailed as error:
            tell(Event(failed_on=error.host))
            sys.exit(f"cannot restore {plan['folder']}: {error}")

    def store_cuts(self) -> None:
        with suppress(OSError):  # The coordinator has the same done, and names the cause.
            self.replica.journal.save()
            self.replica.journal.store()
            self.replica.journal.save()
            self.replica.drop_unused_blobs()

    def carry_out(self, steps: Steps[T]) -> T:
        """Send each round that the coordinator asks for, and hand it the answers or the failure."""
        resume: Callable[[], Round | Pause] = steps.__next__
        with ThreadPoolExecutor(PARALLEL_NODES) as pool:
            while True:
                try:
                    due = resume()
                except StopIteration as end:
                    return cast(T, end.value)
                if isinstance(due, Pause):
                    self._pause(due.seconds)
                    resume = steps.__next__
                    continue
                futures = {host: pool.submit(self._ask, host, due) for host in due.hosts}
                self._await_all(futures)
                if errors := [error for future in futures.values() if (error := future.exception())]:
                    resume = partial(steps.throw, errors[0])
                else:
                    resume = partial(steps.send, {host: future.result() for host, future in futures.items()})

    def _pause(self, seconds: float) -> None:
        time.sleep(seconds) if self._ending else self._has_ended.wait(seconds)

    def _say(self, line: str) -> None:
        """While an attempt is being ended, it is no news that other mirrors do not answer."""
        if self._ending or not self.replica.watcher.is_stopping:
            say(line)

    def _hear_signals(self) -> None:
        watcher = self.replica.watcher
        while True:
            number = signal.sigwait(SIGNALS)
            watcher.stop()
            if number == MIRROR_QUITS:
                with suppress(OSError):
                    self.replica.journal.save()
                os._exit(0)
            if number != MIRROR_IS_WARNED:
                watcher.end(is_well=number == MIRROR_FINISHES)
                term = int(self._channels.term.read_text()) if self._channels.term.exists() else 0
                self._ending = Ending(cut_short=number == MIRROR_IS_CUT_SHORT, term=term)
                self._has_cut.set()
                self._has_ended.set()

    def _keep_watching(self) -> None:
        while True:
            began = time.monotonic()
            with suppress(OSError):
                self._noting_cuts(self.replica.watcher.tick)
            time.sleep(max(TICK_SECONDS, (time.monotonic() - began) / LOOKING_SHARE))

    def _keep_storing(self) -> None:
        while self._has_cut.wait():
            self._has_cut.clear()
            self.store_cuts()
            time.sleep(poll_pause(1))

    def _noting_cuts(self, action: Callable[[], Answer]) -> Answer:
        before = self.replica.journal.revision
        answer = action()
        if self.replica.journal.revision != before:
            self._has_cut.set()
        return answer

    def _at_step(self, request: Step) -> Looked:
        return self._noting_cuts(partial(self.replica.watcher.at_step, request))

    def _left(self, request: Left) -> Empty:
        return self._noting_cuts(partial(self.replica.watcher.left, request))

    def _moved(self, request: Moved) -> Empty:
        self._reader.forget()
        return self.replica.watcher.moved(request)

    def _take_copy(self, request: Copy) -> Copied:
        """It answers in time, so that the island which asks can tell a long copy from a lost host."""
        if not self.replica.watcher.has_begun:
            raise WiretrainError("it is starting")
        host, id = request["host"], request["snapshot"]["id"]
        if host not in self._copies or self._copies[host][0] != id:
            self._copies[host] = id, self._pool.submit(self.replica.keep_copy, request)
        if is_done := bool(wait([self._copies[host][1]], AWAIT_SECONDS).done):
            self._copies.pop(host)[1].result()
        return Copied(is_done=is_done)

    def _present_offers(self) -> dict[str, Offer]:
        others = [host for host in self._plan["addresses"] if host != self._plan["host"]]
        ask = partial(self._ask, due=Round(mirrors.OFFER, PRESENT, others), timeout=SILENT_SECONDS / 4)
        return dict(zip(others, cast("list[Offer]", list(self._pool.map(ask, others)))))

    def _store(self, host: str, file: File) -> File:
        return cast(Wanted, self._ask(host, Round(mirrors.STORE, Wanted(file=file), [host])))["file"]

    def _await_all(self, futures: Mapping[str, Future[object]]) -> None:
        """Wait until no replica is at work, and tell the supervisor which of them are late."""
        tell, is_late = self._channels.tell, False
        while late := wait(futures.values(), AWAIT_SECONDS).not_done:
            tell(Event(awaits=[host for host, future in futures.items() if future in late][:LISTED_NAMES]))
            is_late = True
        if is_late:
            tell(Event(awaits=[]))

    def _ask(self, host: str, due: Round, timeout: float | None = None) -> object:
        timeout = SILENT_SECONDS if due.call in (mirrors.PING, mirrors.COPY) else timeout
        address = (self._plan["addresses"] | (self._plan["islands"] or {}))[host]
        try:
            return calls.ask(address, due.call, due.request, timeout=timeout)
        except (OSError, WiretrainError) as error:
            raise ReplicaFailed(host, error) from error

    def _answers(self, host: str) -> bool:
        try:
            self._ask(host, Round(mirrors.PING, {}, [host]))
        except ReplicaFailed:
            return False
        return True

    def _fetch(self, address: str, digests: list[str]) -> None:
        """An island's attempt goes on when another island is lost."""
        timeout = None if self._plan["islands"] is None else SILENT_SECONDS
        with blobs.fetch(address, "store", digests, timeout=timeout) as bundle:
            self._disk.add_bundle(bundle)


def _is_alive(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


def say(line: str) -> None:
    print(line, flush=True)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    mirror = Mirror(parse(Plan, sys.argv[2]))
    calls.Server(mirror.routes, local_address("mirror"))
    mirror.run()
    os._exit(0)  # Without waiting for another island's copy.
