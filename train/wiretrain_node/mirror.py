"""Copies job_checkpoint_dir among the trainers of an attempt. It runs as the workers' user.

Node rank 0 conducts. A snapshot covers all nodes' folders at a moment when none changes, so that a
checkpoint's shards belong together. A node counts it as kept only when it holds every file.
"""

from __future__ import annotations

import http.client
import json
import shutil
import socketserver
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, TypedDict

from . import snapshots
from .formats import listed
from .shim import Channels
from .snapshots import Changes, Snapshot, Stamps, State, Store
from .state import WiretrainError

PORT = 29401
QUIET_SECONDS = 1.0
RESTLESS_SECONDS = 120
START_SECONDS = 60
PARALLEL_NODES = 32
ERRORS = (OSError, WiretrainError, http.client.HTTPException)


class Plan(TypedDict):
    host: str
    addresses: dict[str, str]  # In rank order.
    epoch: list[int]
    cut_short: bool  # Whether the last attempt, of any launch, may have ended in mid-save.
    folder: str
    store: str
    channels: str


class Replica:
    """What each node does on the conductor's word."""

    def __init__(self, plan: Plan) -> None:
        self.store, self._plan = Store(Path(plan["store"]), Path(plan["folder"]), plan["host"]), plan

    def state(self) -> State:
        return self.store.state

    def look(self) -> Stamps:
        return self.store.look()

    def stage(self) -> Changes:
        self.store.tidy()
        return self.store.stage()

    def keep(self, snapshot: Snapshot, seen: Mapping[str, Stamps]) -> None:
        addresses = self._plan["addresses"]
        sources = [
            addresses[host] for host in (*snapshots.writers(snapshot), *addresses) if host in addresses
        ]
        for digest in self.store.lacks(snapshot):
            if not any(self._fetch(address, digest) for address in sources):
                raise WiretrainError(f"no node has an intact copy of the file with the digest {digest}")
        self.store.keep(snapshot, seen=seen.get(self._plan["host"]))

    def restore(self, current: list[str]) -> None:
        plan = self._plan
        if aside := self.store.restore(
            epoch=plan["epoch"], members=list(plan["addresses"]), was_away=plan["host"] not in current
        ):
            _say(
                f"moved to {self._plan['store']}/set-aside, as the newest snapshot lacks them: "
                f"{listed(aside)}"
            )
        Channels(Path(self._plan["channels"])).tell({"restored": bool(self.store.state["seen"])})

    def _fetch(self, address: str, digest: str) -> bool:
        with _request(address, "GET", digest) as response:
            return response.status == http.client.OK and self.store.add(response) == digest


class Conductor:
    def __init__(self, plan: Plan) -> None:
        self._addresses, self._epoch, self._cut_short = plan["addresses"], plan["epoch"], plan["cut_short"]
        self._snapshot = Snapshot(id=[], files={})
        self._seen: dict[str, Stamps] = {}

    def restore(self) -> None:
        """Give every node the newest whole checkpoint."""
        states: dict[str, State] = self._await_states()
        kept = sorted((s for state in states.values() for s in state["snapshots"]), key=lambda s: s["id"])
        old = kept[-1] if kept else self._snapshot
        last = max(states.values(), key=lambda state: state["epoch"])
        current = [
            h for h, state in states.items() if state["epoch"] == last["epoch"] and not state["restoring"]
        ]
        changes = snapshots.unless_wiped(self._ask("stage", current))
        gone = set(last["members"]) - changes.keys()
        reason = (
            snapshots.doubt(old, changes, gone=gone, cut_short=self._cut_short) if last["epoch"] else None
        )
        if reason:
            _say(f"going back to the last snapshot: {reason}")
            changes = {}
        self._keep(snapshots.merge(old, changes, id=[*self._epoch, 0]), changes)
        self._ask("restore", current=current)
        self._seen = {host: state["seen"] for host, state in self._ask("state").items()}

    def follow(self) -> None:
        before, complaint, rested_at = self._seen, None, time.monotonic()
        while True:
            time.sleep(QUIET_SECONDS)
            try:
                now = self.look()
                if now == before and (now == self._seen or self.take(now)):
                    rested_at = time.monotonic()
                elif time.monotonic() - rested_at > RESTLESS_SECONDS:
                    rested_at = time.monotonic()
                    busy = {name for h in now for name in now[h] if now[h][name] != self._seen[h].get(name)}
                    _say(
                        f"no snapshot, as the folder does not come to rest. Changing: {listed(sorted(busy))}"
                    )
                before, complaint = now, None
            except ERRORS as error:
                if str(error) != complaint:
                    _say(f"cannot take a snapshot, so the last one stays: {error}")
                complaint = str(error)

    def look(self) -> dict[str, Stamps]:
        return self._ask("look")

    def take(self, quiet: dict[str, Stamps]) -> bool:
        """Return False if a file has changed meanwhile."""
        changes = snapshots.unless_wiped(self._ask("stage"))
        if self.look() != quiet:
            return False
        self._seen = quiet  # Whatever comes of it, the same files are not tried again.
        gone = (self._addresses.keys() - changes.keys()) & snapshots.writers(self._snapshot)
        if reason := snapshots.doubt(self._snapshot, changes, gone=gone, cut_short=False):
            raise WiretrainError(reason)
        self._keep(
            snapshots.merge(self._snapshot, changes, id=[*self._epoch, self._snapshot["id"][-1] + 1]), changes
        )
        return True

    def _keep(self, snapshot: Snapshot, changes: Mapping[str, Changes]) -> None:
        seen = {
            host: {name: stamp for name, stamp in each["stamps"].items() if name not in each["broken"]}
            for host, each in changes.items()
        }
        try:
            self._ask("keep", snapshot=snapshot, seen=seen)
        except ERRORS:
            # Some nodes have kept it, and will not offer their part again.
            kept = [s for state in self._ask("state").values() for s in state["snapshots"]]
            self._snapshot = max([self._snapshot, *kept], key=lambda s: s["id"])
            raise
        self._snapshot = snapshot
        if snapshot["files"]:
            size = sum(entry["stamp"][0] for entry in snapshot["files"].values())
            newest = max(snapshot["files"], key=lambda name: snapshot["files"][name]["stamp"][1])
            _say(
                f"every node holds {len(snapshot['files'])} file(s), {size / 1e6:.1f} MB; "
                f"the newest is {newest}"
            )

    def _await_states(self) -> dict[str, State]:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            with suppress(ConnectionError):
                return self._ask("state")
            time.sleep(0.1)
        return self._ask("state")

    def _ask(self, op: str, hosts: list[str] | None = None, **arguments: Any) -> dict[str, Any]:
        def ask(host: str) -> Any:
            with _request(self._addresses[host], "POST", op, json.dumps(arguments)) as response:
                answer = json.load(response)
            if response.status != http.client.OK:
                raise WiretrainError(f"{host}: {answer}")
            return answer

        hosts = list(self._addresses) if hosts is None else hosts
        with ThreadPoolExecutor(PARALLEL_NODES) as pool:
            return dict(zip(hosts, pool.map(ask, hosts)))


@contextmanager
def _request(
    address: str, method: str, name: str, body: str | None = None
) -> Iterator[http.client.HTTPResponse]:
    """With no timeout: a copy may take long, and the supervisors end the attempt if a node is lost."""
    with closing(http.client.HTTPConnection(address, PORT)) as connection:
        connection.request(method, f"/{name}", body)
        yield connection.getresponse()


def serve(replica: Replica, address: str) -> socketserver.BaseServer:
    operations: dict[str, Any] = {
        name: getattr(replica, name) for name in ("state", "look", "stage", "keep", "restore")
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            blob = replica.store.blobs / Path(self.path).name
            if not blob.is_file():
                self.send_error(http.client.NOT_FOUND)
                return
            with blob.open("rb") as stream:
                self._answer(http.client.OK)
                shutil.copyfileobj(stream, self.wfile)

        def do_POST(self) -> None:
            arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                status, answer = http.client.OK, operations[self.path[1:]](**arguments)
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

    server = Server((address, PORT), Handler)
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
    return server


def _say(line: str) -> None:
    print(line, flush=True)


def main() -> None:
    plan: Plan = json.loads(sys.argv[2])
    try:
        serve(Replica(plan), plan["addresses"][plan["host"]])
        if plan["host"] == next(iter(plan["addresses"])):
            conductor = Conductor(plan)
            conductor.restore()
            conductor.follow()
    except ERRORS as error:
        sys.exit(f"cannot restore {plan['folder']}: {error}")
    threading.Event().wait()
