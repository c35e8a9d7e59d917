"""The mirror as a program: serves this node's replica over HTTP, and carries the conductor's requests."""

from __future__ import annotations

import http.client
import json
import shutil
import signal
import socketserver
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, cast

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import bundles
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import (
    LISTED_NAMES,
    WiretrainError,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import OTHER_RELEASE
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.schema import parse
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import (
    KEEP,
    LOOK,
    RESTORE,
    STAGE,
    STATE,
    Operation,
    Plan,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import (
    MIRROR_FINISHES,
    MIRROR_IS_CUT_SHORT,
    MIRROR_PORT,
    Channels,
    Event,
)

from .coordinator import QUIET_SECONDS, ReplicaFailed, Round, SnapshotCoordinator, Steps, T
from .disk import RealDisk
from .replica import Replica

AWAIT_SECONDS = 2
BUNDLE = "bundle"
START_SECONDS = 60
SILENT_SECONDS = 20
PARALLEL_NODES = 32
ERRORS = (OSError, WiretrainError, http.client.HTTPException)


def serve(plan: Plan) -> tuple[socketserver.BaseServer, Replica]:
    disk = RealDisk(Path(plan["store"]), Path(plan["folder"]))

    def fetch(host: str, digests: list[str]) -> None:
        address = plan["addresses"][host]
        with _request(address, "PUT", BUNDLE, json.dumps(digests)) as response:
            if response.status == http.client.OK:
                disk.add_bundle(response)
                return
        for digest in digests:  # Release 0.3.0 serves only one file at a time.
            with _request(address, "GET", digest) as response:
                if response.status == http.client.OK:
                    disk.add_blob(response)

    replica = Replica(plan, disk, fetch=fetch, say=say, tell=Channels(Path(plan["channels"])).tell)
    operations: dict[str, Operation[Any, Any]] = {
        each.name: each for each in (STATE, LOOK, STAGE, KEEP, RESTORE)
    }

    class Handler(BaseHTTPRequestHandler):
        wbufsize = 1 << 16

        def do_GET(self) -> None:
            blob = disk.blob(Path(self.path).name)
            if not blob.is_file():
                self.send_error(http.client.NOT_FOUND)
                return
            with blob.open("rb") as stream:
                self._answer(http.client.OK)
                shutil.copyfileobj(stream, self.wfile)

        def do_PUT(self) -> None:
            digests = parse(list[str], self.rfile.read(int(self.headers["Content-Length"])))
            blobs = (disk.blob(Path(digest).name) for digest in digests)
            self._answer(http.client.OK)
            self.wfile.writelines(
                bundles.blocks((blob.name, blob.open("rb")) for blob in blobs if blob.is_file())
            )

        def do_POST(self) -> None:
            body, name = self.rfile.read(int(self.headers["Content-Length"])), self.path[1:]
            try:
                if name not in operations:
                    raise WiretrainError(OTHER_RELEASE)
                status, answer = http.client.OK, getattr(replica, name)(parse(operations[name].request, body))
            except ERRORS as error:
                status, answer = http.client.INTERNAL_SERVER_ERROR, str(error)
            self._answer(status)
            self.wfile.write(json.dumps(answer).encode())

        def _answer(self, status: int) -> None:
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_: Any) -> None:
            pass

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True
        request_queue_size = 1024

    server = Server((plan["addresses"][plan["host"]], MIRROR_PORT), Handler)
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
    return server, replica


def carry_out(steps: Steps[T], plan: Plan) -> T:
    """Send each round that the conductor asks for, and hand it the answers or the failure."""
    resume: Callable[[], Round] = steps.__next__
    with ThreadPoolExecutor(PARALLEL_NODES) as pool:
        while True:
            try:
                due = resume()
            except StopIteration as end:
                return cast(T, end.value)
            futures = {host: pool.submit(_post, host, plan["addresses"][host], due) for host in due.hosts}
            _await_all(futures, plan)
            if errors := [error for future in futures.values() if (error := future.exception())]:
                resume = partial(steps.throw, errors[0])
            else:
                resume = partial(steps.send, {host: future.result() for host, future in futures.items()})


def _await_all(futures: Mapping[str, Future[object]], plan: Plan) -> None:
    """No replica may still be at work when the conductor goes on. The supervisor hears which are late."""
    tell, is_late = Channels(Path(plan["channels"])).tell, False
    while late := wait(futures.values(), AWAIT_SECONDS).not_done:
        tell(Event(awaits=[host for host, future in futures.items() if future in late][:LISTED_NAMES]))
        is_late = True
    if is_late:
        tell(Event(awaits=[]))


def say(line: str) -> None:
    print(line, flush=True)


def main() -> None:
    """Runs until the supervisor says that the workers have ended, and the last save has been copied."""
    plan, ending = parse(Plan, sys.argv[2]), {MIRROR_FINISHES, MIRROR_IS_CUT_SHORT}
    signal.pthread_sigmask(signal.SIG_BLOCK, ending)
    _, replica = serve(plan)
    first = next(iter(plan["addresses"].values()))
    if first != plan["addresses"][plan["host"]]:
        signal.sigwait(ending)
        replica.trains = False
        while _is_serving(first):
            time.sleep(0.1)
        return
    channels = Channels(Path(plan["channels"]))
    tell = channels.tell
    conductor, deadline = SnapshotCoordinator(plan, say=say, tell=tell), time.monotonic() + START_SECONDS
    for host, address in plan["addresses"].items():
        tell(Event(awaits=[host]))
        while address != first and not _is_serving(address) and time.monotonic() < deadline:
            time.sleep(0.1)
    tell(Event(awaits=[]))
    try:
        carry_out(conductor.restore(), plan)
    except ReplicaFailed as error:
        tell(Event(failed_on=error.host))
        sys.exit(f"cannot restore {plan['folder']}: {error}")
    while not (told := signal.sigtimedwait(ending, QUIET_SECONDS)):
        carry_out(conductor.watch(), plan)
    replica.trains, looked_at = False, time.monotonic()
    while carry_out(conductor.others_train(), plan):
        time.sleep(0.1)
        if time.monotonic() - looked_at > QUIET_SECONDS:  # The grace may end before the others do.
            carry_out(conductor.watch(), plan)
            looked_at = time.monotonic()
    term = int(channels.term.read_text()) if channels.term.exists() else 0
    carry_out(conductor.finish(cut_short=told.si_signo == MIRROR_IS_CUT_SHORT, term=term), plan)


def _is_serving(address: str) -> bool:
    with suppress(*ERRORS), _request(address, "GET", "nothing", timeout=SILENT_SECONDS) as response:
        return bool(response.read())
    return False


def _post(host: str, address: str, due: Round) -> object:
    try:
        with _request(address, "POST", due.operation.name, json.dumps(due.request)) as response:
            body = response.read()
        if response.status != http.client.OK:
            raise WiretrainError(parse(str, body))
        return parse(due.operation.answer, body)
    except ERRORS as error:
        raise ReplicaFailed(host, error) from error


@contextmanager
def _request(
    address: str, method: str, name: str, body: str | None = None, *, timeout: float | None = None
) -> Iterator[http.client.HTTPResponse]:
    """A copy has no timeout: it may take long, and the supervisors end the attempt if a node is lost."""
    with closing(http.client.HTTPConnection(address, MIRROR_PORT, timeout=timeout)) as connection:
        connection.request(method, f"/{name}", body)
        yield connection.getresponse()
