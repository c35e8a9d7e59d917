"""Where a host keeps its state, and which document lies where."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Optional

from .documents import Document
from .files import digest_of, file_digest, walk
from .jobs import JOB_RECORD, LAUNCH, ORDER, SECRETS, STOP_REQUEST, JobRecord, name_of
from .mesh import MEMBERSHIP, TUNING, KeyKind
from .nodes import LOGIN, NODE_RECORD, SPEC
from .transfers import MANIFEST, RECEIPTS, Manifest, Receipt, Receipts

STATE_ROOT = "/var/lib/wiretrain"


class KeyFiles(NamedTuple):
    current: Path
    next: Path  # Exists during a rotation.


class StateDir:
    """One mesh's keys, member table and job control. A node mounts the three folders."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.lock = root / "lock"
        self.spec = SPEC.at(root / "spec.json")  # The last spec that the node met without a warning.
        self.port_forwards = root.with_name(f"{root.name}.doors")  # The SSH user may enter only this.
        self.peers_home = root.with_name(f"{root.name}.peers")  # On a pod.
        self.added = root / "added"  # The names of the system packages that were installed on a pod.
        self.node = NODE_RECORD.at(root / "node.json")

        self.mesh = root / "mesh"
        self.key = self.mesh / "private.key"
        self.key_files: dict[KeyKind, KeyFiles] = {  # In the order in which a rotation switches them.
            "ssh": KeyFiles(self.mesh / "ssh.key", self.mesh / "next-ssh.key"),
            "wireguard": KeyFiles(self.key, self.mesh / "next.key"),
        }
        self.members = MEMBERSHIP.at(self.mesh / "members.json")
        self.config = self.mesh / "wg0.conf"

        self.control = root / "control"
        self.socket = self.control / "supervisor.sock"
        self.order = ORDER.at(self.control / "order.json")
        self.secrets = SECRETS.at(self.control / "secrets.json")
        self.stop = STOP_REQUEST.at(self.control / "stop.json")
        self.job = JOB_RECORD.at(self.control / "job.json")
        self.queue = self.control / "queue"
        self.order_lock = self.control / "order.lock"
        self.reserve = self.control / "reserve"  # Deleted to make room for the record on a full disk.

        self.runtime = root / "runtime"
        self.supervisor = self.runtime / "supervisor.pyz"
        self.tuning = TUNING.at(self.runtime / "tuning.json")
        self.login = LOGIN.at(self.runtime / "login.json")
        self.wireguard_go = self.runtime / "wireguard-go"
        self.entry = self.runtime / "enter"  # Only on a pod: runs a command in the node's environment.

    @classmethod
    def of(cls, mesh_name: str) -> "StateDir":
        return cls(Path(STATE_ROOT, mesh_name))


class LaunchDir:
    """One launch's log, in numbered segments, and its documents."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.launch = LAUNCH.at(root / "launch.json")
        self.result = JOB_RECORD.at(root / "result.json")
        self.bars = root / ".bars"  # JSON: the progress bar that each source is drawing.
        self.prepared = root / ".prepared"  # If it exists, a restarted node skips job_setup.

    def segment(self, number: int) -> Path:
        return self.root / f"output-{number:06d}.log"

    def segments(self) -> list[int]:
        return sorted(int(path.stem.partition("-")[2]) for path in self.root.glob("output-*.log"))


class DataDir:
    """Code, datasets, runs and logs. A node mounts it whole, but a job owns only its run, home and data."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.blobs = root / "blobs"
        self.seeds = root / "seeds"  # Each launch's job_resume_from as an archive, until it is taken in.
        self.home = root / "home"
        self.holder = root / "pod"  # On a pod's volume: its name, locked while its node runs.
        self.jobs = root / "jobs"
        self.datasets = root / "data"
        self.dataset_versions = root / "versions"
        self.pushed = root / "pushed"  # A file for each dataset: its version, or empty until one is whole.
        self.current_src = root / "src"
        self.current_output = root / "output"  # A link into jobs/RUN, which tells which run was the last.

    @classmethod
    def of(cls, mesh_name: str, base: Optional[str]) -> "DataDir":
        return cls(Path(base or STATE_ROOT, mesh_name, "data"))

    def runs(self) -> list[str]:
        return sorted(path.parent.name for path in self.jobs.glob("*/last.json"))

    def current_run(self) -> Optional[str]:
        return self.current_output.readlink().parent.name if self.current_output.is_symlink() else None

    def launched_from(self, folder: str) -> Path:
        """An empty file for each job name that this folder has used here."""
        return self.root / "folders" / digest_of(folder)

    def logs(self, run_or_name: str) -> Path:
        """The runs of one name share it, as each launch has a folder of its own there."""
        return self.jobs / name_of(run_or_name) / "logs"

    def launch(self, run_or_name: str, launch_id: str) -> LaunchDir:
        return LaunchDir(self.logs(run_or_name) / launch_id)

    def parked_src(self, run: str) -> Path:
        return self.jobs / run / "src"

    def src(self, run: str) -> Path:
        """The working folder, which is moved aside while another run uses /job/src."""
        parked = self.parked_src(run)
        return self.current_src if self.current_run() == run and not parked.exists() else parked

    def output(self, run: str) -> Path:
        return self.jobs / run / "output"

    def earlier(self, run: str) -> Path:
        """Copies of results that no one had fetched when the next launch began, in `before-LAUNCH/`."""
        return self.jobs / run / "earlier"

    def snapshots(self, run: str) -> Path:
        return self.jobs / run / "snapshots"

    def packages(self, run: str) -> Path:
        """The environment that job_setup installs into."""
        return self.jobs / run / "python"

    def last(self, run: str) -> Document[JobRecord]:
        return JOB_RECORD.at(self.jobs / run / "last.json")

    def receipts(self, run: str) -> Document[Receipts]:
        return RECEIPTS.at(self.jobs / run / "fetched.json")

    def receipts_for(self, run: str, launch_id: str) -> dict[str, Receipt]:
        """By the folder that has fetched the run after the end of this launch."""
        receipts = self.receipts(run).salvage() or Receipts(folders={})
        return {folder: each for folder, each in receipts["folders"].items() if each["launch"] == launch_id}

    def manifest(self, code: str) -> Document[Manifest]:
        return MANIFEST.at(self.blobs / code)

    def synced(self, run: str) -> Document[Manifest]:
        """The manifest that the working folder was last brought up to."""
        return MANIFEST.at(self.jobs / run / "synced.json")

    def unfinished_syncs(self, run: str) -> Path:
        """The manifests of interrupted syncs. Any of their files may be in the working folder."""
        return self.jobs / run / "syncing"

    def areas(self, run: str) -> dict[str, Path]:
        """The folders in which a run has files, by the first part of those files' names."""
        return {
            "output": self.output(run),
            "src": self.src(run),
            "earlier": self.earlier(run),
            "logs": self.logs(run),
        }

    def written(self, run: str) -> Iterator[tuple[str, os.stat_result]]:
        """What the run has written in `output/` and `src/`, as opposed to the code that was sent."""
        yield from ((f"output/{name}", info) for name, info in walk(self.output(run)))
        root, sent = self.src(run), (self.synced(run).salvage() or Manifest(files={}))["files"]
        for name, info in walk(root):
            is_regular = stat.S_ISREG(info.st_mode)
            was_sent = name in sent and (not is_regular or file_digest(root / name) == sent[name]["digest"])
            if not was_sent and "__pycache__" not in name:
                yield f"src/{name}", info


NODE_STATE = StateDir(Path("/wiretrain"))
NODE_DATA = DataDir(Path("/job"))
NODE_CODE = Path("/run/wiretrain-code")  # The supervisor's archive, unpacked for the workers.
