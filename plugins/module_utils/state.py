"""Where a host keeps its state, and how that is read and written. The supervisor shares this file."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .formats import FORMAT

STATE_ROOT = "/var/lib/wiretrain"


class WiretrainError(Exception):
    """A failure whose message names the cause and the remedy."""


class StateDir:
    """One mesh's keys, member table and job control. A node mounts the three folders."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.lock = root / "lock"
        self.node = root / "node.json"

        self.mesh = root / "mesh"
        self.key = self.mesh / "private.key"
        self.next_key = self.mesh / "next.key"
        self.members = self.mesh / "members.json"
        self.config = self.mesh / "wg0.conf"

        self.control = root / "control"
        self.socket = self.control / "supervisor.sock"
        self.order = self.control / "order.json"
        self.secrets = self.control / "secrets.json"
        self.stop = self.control / "stop.json"
        self.job = self.control / "job.json"

        self.runtime = root / "runtime"
        self.supervisor = self.runtime / "supervisor.pyz"
        self.tuning = self.runtime / "tuning.json"
        self.wireguard_go = self.runtime / "wireguard-go"

    @classmethod
    def of(cls, mesh_name: str) -> StateDir:
        return cls(Path(STATE_ROOT, mesh_name))


class DataDir:
    """Code, output and logs. A node mounts it whole; only what lies in src, output and home is the job's."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.blobs = root / "blobs"
        self.home = root / "home"
        self.jobs = root / "jobs"
        self.current_src = root / "src"
        self.current_output = root / "output"  # A link, which also tells whose current_src is.

    @classmethod
    def of(cls, mesh_name: str, base: str | None) -> DataDir:
        return cls(Path(base or STATE_ROOT, mesh_name, "data"))

    def current_job(self) -> str | None:
        return self.current_output.readlink().parent.name if self.current_output.is_symlink() else None

    def parked_src(self, job: str) -> Path:
        return self.jobs / job / "src"

    def src(self, job: str) -> Path:
        """The working folder, which is parked while a job of another name has its turn."""
        parked = self.parked_src(job)
        return self.current_src if self.current_job() == job and not parked.exists() else parked

    def output(self, job: str) -> Path:
        return self.jobs / job / "output"

    def logs(self, job: str) -> Path:
        return self.jobs / job / "logs"

    def snapshots(self, job: str) -> Path:
        return self.jobs / job / "snapshots"

    def last(self, job: str) -> Path:
        return self.jobs / job / "last.json"

    def synced(self, job: str) -> Path:
        """The manifest that the working folder was last brought up to."""
        return self.jobs / job / "synced.json"


NODE_STATE = StateDir(Path("/wiretrain"))
NODE_DATA = DataDir(Path("/job"))


def log_segment(launch_logs: Path, number: int) -> Path:
    return launch_logs / f"output-{number:06d}.log"


def log_segments(launch_logs: Path) -> list[int]:
    return sorted(int(path.stem.partition("-")[2]) for path in launch_logs.glob("output-*.log"))


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def write_atomically(path: Path, content: bytes, *, mode: int = 0o600) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as stream:
            os.fchmod(descriptor, mode)
            stream.write(content)
            stream.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def encode_document(document: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **document}, indent=1, sort_keys=True).encode() + b"\n"


def write_document(path: Path, document: Mapping[str, Any], *, mode: int = 0o600) -> None:
    write_atomically(path, encode_document(document), mode=mode)


def read_document(path: Path) -> Any:
    """Return the document without its format version, or None if there is none."""
    try:
        document = json.loads(path.read_bytes())
        version = document.pop("format")
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise WiretrainError(f"{path} is damaged ({error}). Move it away and run again.") from error
    if version != FORMAT:
        raise WiretrainError(f"{path} has format {version}, from a newer wiretrain. Upgrade this one.")
    return document
