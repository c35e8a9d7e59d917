"""Real mirrors in temporary folders. A test stands in for the script, and socket pairs for the gateways."""

import io
import json
import os
import shutil
import socket
import struct
import threading
import time
import zipfile
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import open_beneath
from wiretrain_node.checkpoints.coordinator import Ending, SnapshotCoordinator
from wiretrain_node.checkpoints.mirror import Mirror
from wiretrain_node.transport import blobs, calls
from wiretrain_node.transport.dial import Stream


def archive(text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as written:
        written.writestr(zipfile.ZipInfo("data"), text * 100)
    return buffer.getvalue()


def safetensors(text):
    header = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, len(text)]}}).encode()
    return struct.pack("<Q", len(header)) + header + text.encode()


class Trainers:
    def __init__(self, root, folder="folder"):
        self._folder = folder
        self.root, self._attempt, self._clock, self.running = root, 0, time.time(), ExitStack()

    def write(self, host, name, content):
        path = self.root / host / "folder" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        self._clock += 1
        os.utime(path, (self._clock, self._clock))

    def files(self, host, under="folder"):
        folder = self.root / host / under
        return {
            str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()
        }

    def restart(self, hosts):
        """Return what every node's folder then holds."""
        self.running.close()
        self.running.enter_context(patch.object(calls, "dial", self._dial))
        self._routes = {}
        self._attempt += 1
        addresses = {host: host for host in hosts}
        for host in reversed(hosts):
            home = self.root / host
            (home / "store").mkdir(parents=True, exist_ok=True)
            places = {"folder": str(home / self._folder), "store": str(home / "store"), "channels": str(home)}
            plan = {
                "host": host,
                "addresses": addresses,
                "epoch": [1, self._attempt],
                "cut_short": True,
                "is_island": False,
                **places,
            }
            mirror = Mirror(plan)
            blobs.add_route(mirror.routes, partial(open_beneath, home / "store/blobs"))
            self._routes[host] = mirror.routes
        self._mirror, self.said = mirror, []
        (self.root / hosts[0] / "events").unlink(missing_ok=True)
        self._coordinator = SnapshotCoordinator(plan, say=self.said.append, tell=self.said.append)
        mirror.carry_out(self._coordinator.restore())
        assert all(self.files(host) == self.files(hosts[0]) for host in hosts)
        self.resumes = json.loads((self.root / hosts[0] / "events").read_text())["restored"]
        return self.files(hosts[0])

    def snapshot(self, looks=2):
        """One look sees a change, and the next sees that it rests."""
        for _ in range(looks):
            self._mirror.carry_out(self._coordinator.watch())

    def finish(self, *, cut_short=False):
        self._mirror.carry_out(self._coordinator.finish(Ending(cut_short)))

    def _dial(self, host, *_):
        client, server = socket.socketpair()

        def serve():
            with server, server.makefile("rb") as reader:
                self._routes[host].serve(Stream(server, reader))

        threading.Thread(target=serve).start()
        return client

    def cut_off(self, host):
        self._routes[host] = calls.Routes()

    def lose(self, host):
        shutil.rmtree(self.root / host)
