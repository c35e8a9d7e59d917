"""Which run a launch belongs to. The controller decides that, or for a queued launch its scheduler.

A run is a line of launches that continue each other. It owns a working folder, an output folder and a
checkpoint. A job's name only serves to find runs.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Optional

from . import world
from .holdings import Checkpoint, Holding
from .jobs import CheckpointSource, JobRecord, Launch, each_launch, new_run


class JobRun(NamedTuple):
    """One run, as all the hosts that hold a part of it know it."""

    id: str
    job: JobRecord  # Of its last launch.
    held: dict[str, Holding]  # By host.

    @property
    def launch(self) -> Optional[Launch]:
        launches = (each["launch"] for each in self.held.values() if each["launch"])
        return next((each for each in launches if each["id"] == self.job["launch"]), None)

    @property
    def folders(self) -> set[str]:
        return {folder for each in self.held.values() for folder in each["folders"]}

    @property
    def has_checkpoint(self) -> bool:
        return any(each["checkpoint"] or each["has_helpers_checkpoint"] for each in self.held.values())

    @property
    def is_resumable(self) -> bool:
        """Whether it has progress that a new run would leave behind."""
        return self.job["state"] != "succeeded" and self.has_checkpoint

    @property
    def is_false_start(self) -> bool:
        """Whether it has failed for want of a file that an earlier run has."""
        return "missed" in (self.job["failure"] or {}) and not self.has_checkpoint

    @property
    def last_number(self) -> int:
        """Its snapshots are ordered by the launch's number, so the next launch must have a higher one."""
        saved = (each["checkpoint"]["id"][0] for each in self.held.values() if each["checkpoint"])
        return max([self.job["number"], *saved])

    def is_fetched_by(self, folder: str) -> bool:
        return all(folder in each["fetched_by"] for each in self.held.values())

    def checkpoints(self, folder: Optional[str]) -> dict[str, Checkpoint]:
        """By host. Snapshots belong to one folder, so those of another job_checkpoint_dir do not count."""
        saved = {host: each["checkpoint"] for host, each in self.held.items()}
        return {host: each for host, each in saved.items() if each and each["folder"] == folder}


def merged(holdings: Mapping[str, Sequence[Holding]], name: Optional[str] = None) -> list[JobRun]:
    """The runs of this name, or all, in the order of their last launches."""
    held: dict[str, dict[str, Holding]] = {}
    for host, own in holdings.items():
        for each in own:
            if name in (None, each["job"]["name"]):
                held.setdefault(each["run"], {})[host] = each
    runs = [
        JobRun(run, max(each_launch((host, each["job"]) for host, each in parts.items()), key=_age), parts)
        for run, parts in held.items()
    ]
    return sorted(runs, key=lambda run: _age(run.job))


def latest(launch: Launch, runs: Sequence[JobRun]) -> Optional[JobRun]:
    """The newest of the launch's folder, so that a colleague's use of the name changes nothing."""
    own = [run for run in runs if launch.get("folder") in run.folders]
    return next(reversed(own if own or launch.get("knows_name") else runs), None)


def continued(launch: Launch, runs: Sequence[JobRun]) -> Optional[JobRun]:
    """The one among the runs of its name that the launch continues. None if it begins a new run."""
    resume = launch.get("resume", "always")
    if resume == "always":
        return latest(launch, [run for run in runs if not run.is_false_start])
    same = next((run for run in reversed(runs) if run.job["identity"] == launch["identity"]), None)
    if same is None or resume == "never":
        return None
    return same if same.job["state"] != "succeeded" or same in (runs[-1], latest(launch, runs)) else None


def placed_in(launch: Launch, run: Optional[JobRun]) -> Launch:
    """The launch as the next of this run, or as the first of a new one."""
    placed = launch.copy()
    placed["run"] = run.id if run else new_run(launch)
    placed["number"] = max(launch["number"], run.last_number + 1 if run else 0)
    placed["follows_success"] = bool(run and run.job["state"] == "succeeded")
    if "islands" in launch:
        placed["islands"] = {**launch["islands"], "lead": run.job.get("result") if run else None}
    return placed


def homes(launch: Launch, run: Optional[JobRun], hosts: Collection[str], count: int) -> list[str]:
    """Those of these hosts that the launch should keep to, as only a mirrored checkpoint can follow it."""
    needs_its_files = run and (run.has_checkpoint or launch.get("resume") == "always")
    holders = [host for host in hosts if run and host in run.held]
    is_bound = needs_its_files and not best_holder(launch, run) and len(holders) >= count
    return holders if is_bound else list(hosts)


def best_holder(launch: Launch, run: Optional[JobRun]) -> Optional[str]:
    """The host with the run's newest checkpoint. On a tie, one of the launch's trainers."""
    found, trainers = (
        run.checkpoints(launch["checkpoint_dir"]) if run else {},
        world.trainers(launch["nodes"]),
    )
    return max(found, key=lambda host: (found[host]["id"], host in trainers), default=None)


def source_on(holder: str, launch: Launch, addresses: Mapping[str, str]) -> Optional[CheckpointSource]:
    """None if the launch's own trainers hold that checkpoint."""
    is_own = holder in world.trainers(launch["nodes"])
    return None if is_own else CheckpointSource(host=holder, address=addresses[holder])


def _age(job: JobRecord) -> tuple[int, str]:
    return job["number"], job["launch"]
