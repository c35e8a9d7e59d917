"""Where a host keeps its state, and which document lies where."""

from pathlib import Path
from typing import Optional

from .documents import Document
from .jobs import JOB_RECORD, LAUNCH, ORDER, SECRETS, STOP_REQUEST, JobRecord
from .mesh import MEMBERSHIP, TUNING
from .nodes import LOGIN, NODE_RECORD, SPEC
from .transfers import MANIFEST, Manifest

STATE_ROOT = "/var/lib/wiretrain"


class StateDir:
    """One mesh's keys, member table and job control. A node mounts the three folders."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.lock = root / "lock"
        self.spec = SPEC.at(root / "spec.json")  # The last spec that the node met without a warning.
        self.port_forwards = root.with_name(f"{root.name}.doors")  # The SSH user may enter only this.
        self.node = NODE_RECORD.at(root / "node.json")

        self.mesh = root / "mesh"
        self.key = self.mesh / "private.key"
        self.next_key = self.mesh / "next.key"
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
    """Code, output and logs. A node mounts it whole, but the job owns only src, output and home."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.blobs = root / "blobs"
        self.home = root / "home"
        self.jobs = root / "jobs"
        self.datasets = root / "data"
        self.pushed = root / "pushed"  # A file for each dataset: its version, or empty until it is whole.
        self.current_src = root / "src"
        self.current_output = root / "output"  # A link into jobs/NAME, which tells which job ran last.

    @classmethod
    def of(cls, mesh_name: str, base: Optional[str]) -> "DataDir":
        return cls(Path(base or STATE_ROOT, mesh_name, "data"))

    def current_job(self) -> Optional[str]:
        return self.current_output.readlink().parent.name if self.current_output.is_symlink() else None

    def parked_src(self, job: str) -> Path:
        return self.jobs / job / "src"

    def src(self, job: str) -> Path:
        """The working folder, which is moved aside while a job of another name uses /job/src."""
        parked = self.parked_src(job)
        return self.current_src if self.current_job() == job and not parked.exists() else parked

    def output(self, job: str) -> Path:
        return self.jobs / job / "output"

    def logs(self, job: str) -> Path:
        return self.jobs / job / "logs"

    def launch(self, job: str, launch_id: str) -> LaunchDir:
        return LaunchDir(self.logs(job) / launch_id)

    def snapshots(self, job: str) -> Path:
        return self.jobs / job / "snapshots"

    def packages(self, job: str) -> Path:
        """The environment that job_setup installs into."""
        return self.jobs / job / "python"

    def seed(self, job: str) -> Path:
        """job_resume_from as an archive, until the launch has taken it in."""
        return self.jobs / job / "seed"

    def last(self, job: str) -> Document[JobRecord]:
        return JOB_RECORD.at(self.jobs / job / "last.json")

    def manifest(self, code: str) -> Document[Manifest]:
        return MANIFEST.at(self.blobs / code)

    def synced(self, job: str) -> Document[Manifest]:
        """The manifest that the working folder was last brought up to."""
        return MANIFEST.at(self.jobs / job / "synced.json")

    def unfinished_syncs(self, job: str) -> Path:
        """The manifests of interrupted syncs. Any of their files may be in the working folder."""
        return self.jobs / job / "syncing"


NODE_STATE = StateDir(Path("/wiretrain"))
NODE_DATA = DataDir(Path("/job"))
