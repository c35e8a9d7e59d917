"""What it takes to bring any node to the desired state: its supervisor, its folders and its record."""

from __future__ import annotations

import hashlib
import shutil
import zipfile
from abc import ABC, abstractmethod
from pathlib import Path

from ..contract import queue_entries
from ..contract.errors import WiretrainError
from ..contract.files import digest_of, write_atomically
from ..contract.jobs import JobRecord, is_active
from ..contract.nodes import Login, NodeSpec
from ..contract.state import DataDir, StateDir
from . import pod_folders, proxies, supervisor_client

START_SECONDS = 60


class Node(ABC):
    def __init__(self, state: StateDir, *, check_mode: bool) -> None:
        self.before: dict[str, object] = {}
        self.after: dict[str, object] = {}
        self.warnings: list[str] = []
        self.state, self.name, self.check_mode = state, state.root.name, check_mode

    @abstractmethod
    def converge(
        self, spec: NodeSpec, *, supervisor: bytes, login: dict[str, str], archive: str | None
    ) -> None: ...

    @abstractmethod
    def _take_down(self) -> None: ...

    @abstractmethod
    def _last_words(self) -> str:
        """Of the supervisor."""

    def remove(self, *, data_dir: str | None, hostname: str, purge: bool) -> None:
        record = self.state.node.salvage()
        data = Path(record["data_dir"]) if record else DataDir.of(self.name, data_dir).root
        self._take_down()
        if purge and not record and (other := pod_folders.other_holder(DataDir(data), hostname)):
            self.warnings.append(f"{data} is kept, as it holds the data of {other}.")
            purge = False
        for path in (
            self.state.control,
            self.state.runtime,
            self.state.port_forwards,
            *([data] if purge else []),
        ):
            if path.exists() and self.differs(str(path), "present", "absent") and not self.check_mode:
                shutil.rmtree(path)
        if not self.check_mode:
            self.state.node.delete()
            self.state.spec.delete()

    def differs(self, key: str, before: object, after: object) -> bool:
        if before != after:
            self.before[key], self.after[key] = before, after
        return before != after

    def _running_job(self) -> JobRecord | None:
        job = supervisor_client.current_job(self.state, supervisor_client.status(self.state))
        return job if is_active(job) else None

    def is_busy(self) -> bool:
        return bool(self._running_job() or queue_entries.held(self.state))

    def protect_job(self, changes: list[str], *, allowed: bool) -> None:
        if not allowed and (job := self._running_job()):
            raise WiretrainError(
                f"changing {', '.join(changes)} needs a new node, which would end the running job "
                f"'{job['name']}'. Stop the job first, or set node_recreate=true."
            )
        if not allowed and (queued := queue_entries.held(self.state)):
            raise WiretrainError(
                f"changing {', '.join(changes)} would change what the queued job "
                f"'{queued[0]['order']['launch']['name']}' runs in. "
                "Stop the job first, or set node_recreate=true."
            )

    def make_folders(self, data: DataDir) -> None:
        # Workers must be able to enter these. The parent folder keeps the host's other users out.
        data.root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder, mode in ((self.state.control, 0o700), (self.state.runtime, 0o755), (data.root, 0o755)):
            folder.mkdir(exist_ok=True)
            folder.chmod(mode)

    def compare_files(self, spec: NodeSpec, supervisor: bytes) -> tuple[bytes, Login]:
        """Return the supervisor and the login that the node is to have."""
        stored = self.state.supervisor.read_bytes() if self.state.supervisor.exists() else None
        if stored and stored != supervisor and (job := job_that_pins_release(self.state)):
            self.warnings.append(
                f"it keeps another release's supervisor for the job '{job}'. Provision again after the job."
            )
            supervisor = stored
        self.differs("supervisor", stored and _digest(stored), _digest(supervisor))
        shared = Login(groups=spec["groups"], proxies=proxies.for_workers(spec["subnet"]))
        self.differs("login", _shown(self.state.login.salvage()), _shown(shared))
        if self.check_mode:
            record = self.state.node.salvage()
            self.differs("user", record and record["user"], spec["user"])
        return supervisor, shared

    def write_files(self, supervisor: bytes, shared: Login) -> None:
        self.state.spec.delete()
        if shared != self.state.login.salvage():
            self.state.login.write(shared)
        if "supervisor" in self.after:
            write_atomically(self.state.supervisor, supervisor, mode=0o644)

    def knows_software(self, spec: NodeSpec, container: str) -> bool:
        """Whether the node's record still holds."""
        old = self.state.node.salvage()
        is_known = old and (old["container"], old["user"]) == (container, spec["user"])
        # Ask torch again if it missed a GPU last time, as the driver may have been repaired since.
        if old and is_known and old["visible_gpus"] >= old["gpus"]:
            return True
        self.differs("user", old and old["user"], spec["user"])
        self.differs("container_id", old and old["container"], container)
        return False

    def await_supervisor(self, supervisor: bytes) -> None:
        """An idle supervisor restarts itself into the stored code. The next launch needs that done."""
        status = supervisor_client.wait_for(
            self.state,
            lambda status: status["version"] == _digest(supervisor) or is_active(status["job"]),
            seconds=START_SECONDS,
        )
        if status is None:
            said = self._last_words()
            raise WiretrainError(f"the supervisor did not start in {START_SECONDS} s. It said:\n{said}")
        status = supervisor_client.status(self.state, reconcile=True) or status
        if status["tunnel"]["error"]:
            raise WiretrainError(f"the tunnel is down: {status['tunnel']['error']}")


def job_that_pins_release(state: StateDir) -> str | None:
    """The name of a job that needs the stored supervisor, because all nodes of a job must run one release."""
    if not zipfile.is_zipfile(state.supervisor):
        return None
    # The queue is read first, so that a launch that moves from there to the order meanwhile is not missed.
    if queued := queue_entries.held(state):
        return queued[0]["order"]["launch"]["name"]
    if (order := state.order.salvage()) is None:
        return None
    launch, status, stop = order["launch"], supervisor_client.status(state), state.stop.salvage()
    if status is None and stop and stop["launch"] == launch["id"]:
        return None  # Otherwise a supervisor that cannot start could never be replaced.
    # A node that is down rejoins its launch when it starts, so its stored record counts.
    job = status["job"] if status else state.job.salvage()
    has_ended = job is not None and job["launch"] == launch["id"] and not is_active(job)
    return None if has_ended else launch["name"]


def _shown(login: Login | None) -> object:
    """For the diff, which must not show a proxy's password."""
    return login and {**login, "proxies": login["proxies"] and digest_of(login["proxies"])[:4]}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
