"""What a run has learnt so far. Each action writes what it finds, and the steps read it.

Ansible runs every task in a process of its own, so the record lives in files, in a folder that Ansible
removes when the run ends. Its values were validated when they came from the hosts.
"""

from __future__ import annotations

import fcntl
import json
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, Literal, TypedDict, TypeVar, cast

from ...module_utils.contract.datasets import Dataset, Transfer
from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.files import digest_of
from ...module_utils.contract.jobs import JobRecord
from ...module_utils.contract.mesh import Keys, Table
from ...module_utils.contract.messages import Rates, Reduced, Status
from ...module_utils.contract.nodes import NodeOutcome
from ...module_utils.contract.survey import Survey
from ...module_utils.contract.transfers import Code
from ..planner.spreading import Room
from ..transfer.results import Label
from ..transfer.upload import Contents

T = TypeVar("T")


class Start(TypedDict):
    outside: list[str]  # The hosts that --limit leaves out.
    source: Code | None  # Only in a run that trains.


class Absence(TypedDict):
    """Why a host gave no survey."""

    why: Literal["unreachable", "failed"]
    system: str | None  # What it runs, if that is not Linux.
    message: str


class Fetched(TypedDict):
    """Of one run, from one host."""

    label: Label
    job: JobRecord
    folder: str
    fetched: int
    bytes: int
    left: dict[str, str]  # A reason -> the files that stay on the host for it.
    picture: str | None
    checkpoint: str | None
    earlier: list[str]  # Where files of the run's earlier launches have gone.
    made_way: str | None  # Where the results of another run have gone.


class Entry(Generic[T]):
    def __init__(self, path: Path) -> None:
        self._path = path

    def exists(self) -> bool:
        return self._path.exists()

    def read(self) -> T:
        if not self.exists():
            raise WiretrainError("This task needs the survey that each of wiretrain's playbooks begins with.")
        return cast(T, json.loads(self._path.read_bytes()))

    def write(self, value: T) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(json.dumps(value))

    def is_newer_than(self, seconds: float) -> bool:
        with suppress(FileNotFoundError):
            return time.time() - self._path.stat().st_mtime < seconds
        return False

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)


class EachHost(Generic[T]):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __getitem__(self, host: str) -> Entry[T]:
        return Entry(self._folder / digest_of(host))  # A host's name need not be a valid file name.

    def read(self, hosts: Iterable[str]) -> dict[str, T]:
        """The values of those hosts that have one, in the given order."""
        entries = ((host, self[host]) for host in hosts) if self._folder.exists() else ()
        return {host: entry.read() for host, entry in entries if entry.exists()}


class Record:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.start = Entry[Start](folder / "start")
        # Each host that was asked is in one of these two, by its latest answer.
        self.surveys = EachHost[Survey](folder / "surveys")
        self.absences = EachHost[Absence](folder / "absences")

        self.table = Entry[Table](folder / "table")
        self.nodes = EachHost[NodeOutcome](folder / "nodes")

        self.followed = EachHost[JobRecord | None](folder / "followed")
        self.job_seen = Entry[None](folder / "job_seen")  # Written whenever a host shows the job as active.
        self.fetched = EachHost[list[Fetched]](folder / "fetched")

        self.dataset = Entry[Dataset](folder / "dataset")
        self.contents = Entry[Contents](folder / "contents")
        self.rooms = EachHost[Room](folder / "rooms")
        self.transfers = EachHost[Transfer](folder / "transfers")

        self.examined = EachHost[Status](folder / "examined")
        self.rates = EachHost[dict[str, Rates]](folder / "rates")  # By the peer's address.
        self.reduced = EachHost[Reduced](folder / "reduced")
        self.test_errors = EachHost[str](folder / "test_errors")

    def clear(self) -> None:
        """One call of ansible-playbook may hold several runs."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()

    @contextmanager
    def fetched_snapshot(self, run: str) -> Iterator[Entry[list[int]]]:
        """The id of the newest that has arrived. It is locked, so that hosts offer theirs in turn."""
        self.folder.mkdir(exist_ok=True)
        with (self.folder / f"snapshot-{run}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield Entry(self.folder / f"snapshot-{run}")

    def note_survey(self, host: str, survey: Survey) -> None:
        self.absences[host].delete()
        self.surveys[host].write(survey)

    def note_absence(self, host: str, absence: Absence) -> None:
        self.surveys[host].delete()
        self.absences[host].write(absence)

    def note_keys(self, host: str, keys: Keys) -> None:
        if (entry := self.surveys[host]).exists():
            survey = entry.read()
            survey["public_key"], survey["next_public_key"] = keys["public_key"], keys["next_public_key"]
            entry.write({**survey, "ssh_keys": keys["ssh_keys"]})

    def note_rates(self, host: str, address: str, rates: Rates) -> None:
        entry = self.rates[host]
        entry.write({**(entry.read() if entry.exists() else {}), address: rates})
