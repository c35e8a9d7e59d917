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
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import MOVED, NEED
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


def save_as_trainer(trainers, step, *, up_to=None):
    files = {
        "config.json": b"{}",
        "model.safetensors": safetensors(str(step)),
        "training_args.bin": archive("arguments"),
        "optimizer.pt": archive(str(step)),
        "rng_state_0.pth": archive("a"),
        "trainer_state.json": b"{}",
    }
    for name, content in list(files.items())[:up_to]:
        trainers.write("a", f"checkpoint-{step}/{name}", content)
    trainers.write("b", f"checkpoint-{step}/rng_state_1.pth", archive("b"))


def folders(files):
    return {name.partition("/")[0] for name in files}


class Trainers:
    def __init__(self, root, folder="folder"):
        self._folder, self.now, self.mirrors, self.islands = folder, 0, {}, {}
        self.root, self._attempt, self._clock, self.running = root, 0, time.time(), ExitStack()

    def path(self, host, name=""):
        return self.root / host / "folder" / name

    def write(self, host, name, content):
        path = self.root / host / "folder" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        self._clock += 1
        os.utime(path, (self._clock, self._clock))

    def save(self, files, host="a"):
        for name, content in files.items():
            self.write(host, name, content)

    def files(self, host, under="folder"):
        folder = self.root / host / under
        return {
            str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()
        }

    def restart(self, hosts, *, procs=1, are_alike=True):
        """Return what the first node's folder then holds."""
        self.running.close()
        self.running.enter_context(patch.object(calls, "dial", self._dial))
        for host, mirror in self.mirrors.items():
            if (self.root / host / "store").exists():
                mirror.replica.journal.save()
        self._routes, self.mirrors, self.steps, self._procs = {}, {}, 0, procs
        self._attempt += 1
        for host in reversed(hosts):
            plan = self.start(host, hosts)
        self._mirror, self.said = self.mirrors[hosts[0]], []
        (self.root / hosts[0] / "events").unlink(missing_ok=True)
        self._coordinator = SnapshotCoordinator(
            plan, now=lambda: self.now, say=self.said.append, tell=self.said.append
        )
        self._mirror.carry_out(self._coordinator.restore())
        assert not are_alike or all(self.files(host) == self.files(hosts[0]) for host in hosts)
        told = json.loads((self.root / hosts[0] / "events").read_text())
        self.resumes = told["restored"] and os.path.relpath(told["save"], self.path(hosts[0]))
        return self.files(hosts[0])

    def start(self, host, hosts):
        home = self.root / host
        (home / "store").mkdir(parents=True, exist_ok=True)
        plan = {
            "host": host,
            "addresses": {each: each for each in hosts},
            "epoch": [1, self._attempt],
            "cut_short": True,
            "islands": self.islands.get(host),
            "procs": self._procs,
            "folder": str(home / self._folder),
            "store": str(home / "store"),
            "channels": str(home),
        }
        mirror = self.mirrors[host] = Mirror(plan, now=lambda: self.now)
        blobs.add_route(mirror.routes, partial(open_beneath, home / "store/blobs"))
        self._routes[host] = mirror.routes
        return plan

    def step(self, count=1, *, writing=""):
        """All workers make steps, and no time passes. On the hosts `writing`, a thread is still saving."""
        for _ in range(count):
            self.steps += 1
            for host in self.mirrors:
                for worker in range(self._procs):
                    self.step_of(host, self.steps, worker=worker, is_writing=host in writing)

    def step_of(self, host, step, *, worker=0, is_writing=False, stride=1):
        """Return whether the worker is told to wait."""
        request = {
            "worker": (os.getpid(), 1)[worker],
            "step": step,
            "next": step + stride,
            "is_writing": is_writing,
            "is_last": False,
        }
        looked = self.mirrors[host].replica.watcher.at_step(request)
        self.mirrors[host].store_cuts()
        return looked["is_early"]

    def move(self, host, source, target=None):
        """As a script does it, which tells its mirror."""
        self.path(host, source).rename(self.path(host, target)) if target else shutil.rmtree(
            self.path(host, source)
        )
        self._ask(host, MOVED, {"source": source, "target": target, "step": self.steps})

    def need(self, host, name, purpose="read"):
        return self._ask(host, NEED, {"name": name, "purpose": purpose, "is_synchronised": True})["names"]

    def listing(self, host, folder=""):
        told = self._ask(host, NEED, {"name": folder, "purpose": "list", "is_synchronised": True})
        return sorted({*os.listdir(self.path(host, folder)), *told["names"]} - {*told["stale"]})

    def snapshot(self, seconds=2):
        """In one second a change is seen, and in the next it rests."""
        for _ in range(seconds):
            self.now += 1
            for mirror in self.mirrors.values():
                mirror.replica.watcher.tick()
            self._mirror.carry_out(self._coordinator.watch())

    def finish(self, *, cut_short=False):
        for mirror in self.mirrors.values():
            mirror.replica.watcher.end(is_well=not cut_short)
        self._mirror.carry_out(self._coordinator.finish(Ending(cut_short)))

    def _ask(self, host, call, request):
        return calls.ask(host, call, request, timeout=60)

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
