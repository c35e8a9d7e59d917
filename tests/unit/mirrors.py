"""Real mirrors on loopback and in temporary folders, with a test in place of the script."""

import io
import json
import os
import shutil
import socket
import struct
import time
import zipfile
from contextlib import ExitStack

from wiretrain_node.checkpoints import mirror as server
from wiretrain_node.checkpoints.coordinator import SnapshotCoordinator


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
        self._attempt += 1
        addresses = {
            host: f"127.{77 + os.getpid() % 100}.{os.getpid() // 100 % 250}.{ord(host)}" for host in hosts
        }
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
            serving = self.running.enter_context(server.serve(plan)[0])
            self.running.callback(serving.shutdown)
            self.running.callback(serving.socket.shutdown, socket.SHUT_RDWR)  # Wakes its loop.
        self._plan, self.said = plan, []
        (self.root / hosts[0] / "events").unlink(missing_ok=True)
        self._conductor = SnapshotCoordinator(plan, say=self.said.append, tell=self.said.append)
        server.carry_out(self._conductor.restore(), plan)
        assert all(self.files(host) == self.files(hosts[0]) for host in hosts)
        self.resumes = json.loads((self.root / hosts[0] / "events").read_text())["restored"]
        return self.files(hosts[0])

    def snapshot(self, looks=2):
        """One look sees a change, and the next sees that it rests."""
        for _ in range(looks):
            server.carry_out(self._conductor.watch(), self._plan)

    def finish(self, *, cut_short=False):
        server.carry_out(self._conductor.finish(cut_short=cut_short), self._plan)

    def lose(self, host):
        shutil.rmtree(self.root / host)
