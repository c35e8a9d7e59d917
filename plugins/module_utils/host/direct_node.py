"""A node that runs on a pod itself, with the pod's own Python and torch."""

from __future__ import annotations

import os
import platform
import resource
import signal
import time
from contextlib import suppress
from pathlib import Path

from ..commands import run
from ..contract import pods
from ..contract.errors import WiretrainError
from ..contract.files import digest_of, remove_tree, write_atomically
from ..contract.nodes import POD_IMAGE, NodeRecord, NodeSpec
from ..contract.state import NODE_CODE, NODE_STATE, DataDir
from ..contract.workers import CHANNELS
from . import datasets, inside, peer_logins, pod_folders, pod_software
from .node import Node

STOP_SECONDS = 30
LOG = NODE_STATE.control / "supervisor.log"


class DirectNode(Node):
    def converge(
        self, spec: NodeSpec, *, supervisor: bytes, login: dict[str, str], archive: str | None
    ) -> None:
        state, data = self.state, DataDir.of(self.name, spec["data_dir"])
        if pod_folders.are_taken(state):
            raise WiretrainError(pods.TAKEN)
        env = pod_software.environment()
        python = pod_software.python(spec, env)
        recipe = digest_of([spec["packages"], spec["requirements"], spec["constraints"], spec["python"]])
        venv = pod_software.ENVIRONMENTS / digest_of([recipe, python])[:16]
        built = venv / ".built"

        def script() -> str:
            return pod_software.entry_script(venv, spec, python, env)

        stored = state.entry.read_text() if state.entry.exists() else None
        settings = (  # The environment may hold secrets, so the diff shows only a digest.
            ("node_requirements", built.exists() and recipe[:16], recipe[:16]),
            ("environment", stored and digest_of(stored)[:8], digest_of(script())[:8]),
            ("node_data_dir", pod_folders.lead_to(state, data) and str(data.root), str(data.root)),
        )
        drift = [key for key, before, after in settings if self.differs(key, before, after)]
        is_down = self.differs("node", "running" if _processes("keep") else "stopped", "running")
        if drift and not is_down:
            self.protect_job(drift, allowed=spec["recreate"])
        supervisor, shared = self.compare_files(spec, supervisor)
        if self.check_mode:
            return

        self.make_folders(data)
        self.write_files(supervisor, shared)
        if not built.exists():  # Beside the last one, so that a failure leaves a running node as it is.
            pod_software.build(state, venv, spec, python, env)
            built.touch()
        if spec["data_dir"] and (is_down or "node_data_dir" in drift):
            pod_folders.claim(data, spec["hostname"])
        if drift or is_down:
            self._stop()
            pod_software.remove(state, keep=venv)
            write_atomically(state.entry, script().encode())
            pod_folders.attach(state, data)
            inside.start(state, python, *inside.SUPERVISOR, "keep", log=str(LOG))
        self.await_supervisor(supervisor)
        self._record(spec, digest_of([script(), str(data.root)]), recipe, data)
        if not self.warnings:
            state.spec.write(spec)

    def _take_down(self) -> None:
        self.differs("node", "present" if self.state.entry.exists() else "absent", "absent")
        if not (self.check_mode or pod_folders.are_taken(self.state)):
            self._stop()
            pod_software.remove(self.state)
            inside.uninstall(self.state)
            pod_folders.detach(self.state)
            for folder in (NODE_CODE, CHANNELS.root, pods.SOCKETS):
                remove_tree(folder)

    def _last_words(self) -> str:
        return run("tail", "--lines=20", str(LOG))

    def _stop(self) -> None:
        deadline = time.monotonic() + STOP_SECONDS
        while pod_folders.are_ours(self.state) and (found := _processes()):
            if time.monotonic() > deadline:
                raise WiretrainError(f"its node has not stopped in {STOP_SECONDS} s. Restart the pod.")
            for pid in found:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
            time.sleep(0.1)
        for uid in (pods.WORKERS_ID, pods.PEERS_ID):  # Workers outlive a node that was killed.
            peer_logins.end_processes_of(uid)

    def _record(self, spec: NodeSpec, identity: str, recipe: str, data: DataDir) -> None:
        if self.knows_software(spec, identity):
            return
        try:
            software = inside.software(self.state, spec["user"])
        except WiretrainError as error:
            advice = "If it lies under /root, `chmod o+x /root` lets the workers reach it."
            raise WiretrainError(f"{error} {advice}") from error
        record: NodeRecord = {
            **software,
            "container": identity,
            "image": f"{POD_IMAGE} {digest_of(software['packages'])[:6]}, torch {software['torch']}",
            "image_digest": "",
            "recipe": recipe,
            "architecture": platform.machine(),
            "user": spec["user"],
            "data_dir": str(data.root),
            "gpus": len(spec["gpu_minors"]),
            "mounts": [],
            "writable_mounts": [],
            "memlock": resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] == resource.RLIM_INFINITY,
        }
        self.state.node.write(record)


def _processes(*program: str) -> list[int]:
    """Those that the host has started in the node, or only one program of the supervisor's archive."""
    found, own = [], [*inside.SUPERVISOR, *program]
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            words = os.fsdecode(path.read_bytes()).split("\0")[:-1]
            if words[1 : len(own) + 1] == own or (not program and tuple(words) == datasets.DAEMON):
                found.append(int(path.parent.name))
    return found
