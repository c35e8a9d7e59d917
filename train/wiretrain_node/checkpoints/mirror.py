"""The mirror as a program: answers for this node's replica, and carries the snapshot coordinator's calls."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import cast

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import (
    LISTED_NAMES,
    WiretrainError,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import (
    KEEP,
    LOOK,
    PING,
    RESTORE,
    STAGE,
    STATE,
    Plan,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.schema import parse
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import (
    MIRROR_FINISHES,
    MIRROR_IS_CUT_SHORT,
    Channels,
    Event,
)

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
from .replica import Replica

AWAIT_SECONDS = 2
PARALLEL_NODES = 32
SIGNALS = {MIRROR_FINISHES, MIRROR_IS_CUT_SHORT}


class Mirror:
    """A copy may take any time, so it has no timeout. The supervisors end the attempt if a node is lost."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._channels = plan, Channels(Path(plan["channels"]))
        self._disk = RealDisk(Path(plan["store"]), Path(plan["folder"]))
        self._replica = replica = Replica(
            plan, self._disk, fetch=self._fetch, say=say, tell=self._channels.tell
        )
        self._ending: Ending | None = None
        self.routes = calls.Routes()
        self.routes.add(PING, lambda _: {})
        self.routes.add(STATE, replica.state)
        self.routes.add(LOOK, replica.look)
        self.routes.add(STAGE, replica.stage)
        self.routes.add(KEEP, replica.keep)
        self.routes.add(RESTORE, replica.restore)

    def run(self) -> None:
        """Until the supervisor says that the workers have ended, and the last save has been copied."""
        plan, tell = self._plan, self._channels.tell
        first = next(iter(plan["addresses"]))
        if first != plan["host"]:
            while not self._ending or self._answers(first):
                self._pause(poll_pause(len(plan["addresses"])) if self._ending else 3600)
            return
        try:
            self.carry_out(
                SnapshotCoordinator(plan, say=say, tell=tell).run(time.monotonic, lambda: self._ending)
            )
        except ReplicaFailed as error:
            tell(Event(failed_on=error.host))
            sys.exit(f"cannot restore {plan['folder']}: {error}")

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
        if told := signal.sigtimedwait(SIGNALS, seconds):
            term = int(self._channels.term.read_text()) if self._channels.term.exists() else 0
            self._ending = Ending(cut_short=told.si_signo == MIRROR_IS_CUT_SHORT, term=term)
            self._replica.trains = False

    def _await_all(self, futures: Mapping[str, Future[object]]) -> None:
        """Wait until no replica is at work, and tell the supervisor which of them are late."""
        tell, is_late = self._channels.tell, False
        while late := wait(futures.values(), AWAIT_SECONDS).not_done:
            tell(Event(awaits=[host for host, future in futures.items() if future in late][:LISTED_NAMES]))
            is_late = True
        if is_late:
            tell(Event(awaits=[]))

    def _ask(self, host: str, due: Round) -> object:
        timeout = SILENT_SECONDS if due.call is PING else None
        try:
            return calls.ask(self._plan["addresses"][host], due.call, due.request, timeout=timeout)
        except (OSError, WiretrainError) as error:
            raise ReplicaFailed(host, error) from error

    def _answers(self, host: str) -> bool:
        try:
            self._ask(host, Round(PING, {}, [host]))
        except ReplicaFailed:
            return False
        return True

    def _fetch(self, host: str, digests: list[str]) -> None:
        with blobs.fetch(self._plan["addresses"][host], "store", digests, timeout=None) as bundle:
            self._disk.add_bundle(bundle)


def say(line: str) -> None:
    print(line, flush=True)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    mirror = Mirror(parse(Plan, sys.argv[2]))
    calls.Server(mirror.routes, local_address("mirror"))
    mirror.run()
