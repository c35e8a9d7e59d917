"""The files through which a supervisor and the programs that it starts for a launch talk to each other."""

import fcntl
import json
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Optional, TypedDict

from .activity import Vitals
from .documents import Format
from .files import open_beneath
from .reasons import Reason

# Where the supervisor's archive keeps the sitecustomize that applies patches to a script.
STARTUP_FILE = "startup/sitecustomize.py"
PTH_NAME = "zz-wiretrain.pth"  # Among the packages of the node's Python, it keeps that loaded.
# Tells the mirror that the workers are being stopped.
MIRROR_IS_WARNED = signal.SIGTERM
# Then one of these says that they have ended by themselves, have been stopped, or are to restart.
MIRROR_FINISHES = signal.SIGUSR1
MIRROR_IS_CUT_SHORT = signal.SIGUSR2
MIRROR_QUITS = signal.SIGHUP


class Brief(TypedDict):
    """What each worker's shim is to run."""

    command: list[str]
    folder: str
    first_rank: Optional[int]  # None where the rendezvous gives the ranks.
    world_size: int
    resumes: bool
    checkpoint_dir: Optional[str]


class SyncOrders(TypedDict):
    run: str
    code: str
    parked: Optional[str]  # The run whose working folder has just been moved aside.
    keep_as: Optional[str]  # The folder in `earlier` that gets a copy of the run's results first.


class Event(TypedDict, total=False):
    """From a shim as its worker starts and ends, or from another of the launch's programs."""

    local_rank: int
    rank: int
    status: int
    signalled: bool
    restored: bool  # Whether there was a checkpoint.
    newest: str  # Its newest file, and when that was written.
    save: str  # The path of its newest save.
    note: str  # For the summary.
    remark: str  # For the summary too, in place of the last one of its topic.
    topic: str
    vitals: Vitals
    awaits: list[str]  # The hosts that have not answered the mirror for a while.
    warning: str
    launcher: int  # The process id of a torchrun that job_command has started.
    joined: bool  # Whether the default group that a process has formed reaches beyond its host.
    compressing: bool  # job_compression=diloco has kept a model within its host.
    compressed: bool  # job_compression has taken effect: for diloco, the hosts have exchanged a model.
    in_step: bool  # Whether the island's weights follow the others'.
    term: int  # With that, of the shared weights that it has.
    problem: str  # Why the program that tells this is about to fail.
    reason: Reason  # With that.
    is_unfit: bool  # With that, whether this node is of no more use to the launch.
    failed_on: str  # The host on which the restore has failed.


BRIEF = Format(Brief, mode=0o644)


class Channels:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.brief = BRIEF.at(root / "brief.json")
        self.events = root / "events"
        self.term = root / "term"  # Of an island's weights once it has finished, for its mirror.
        self.outcomes = root / "outcomes"  # A folder, for how the workers of a job_command have ended.
        self.dumps = root / "dumps"  # Gets the stacks of a worker that is sent SIGURG.

    def output(self, source: str) -> Path:
        return self.root / source

    def worker(self, local_rank: int) -> str:
        return f"worker{local_rank}"

    def has_crash(self) -> bool:
        """Each outcome ends with an exit status, unless its Python still runs and holds a lock on it."""
        for path in self.outcomes.glob("[!.]*"):
            with suppress(OSError), open_beneath(self.outcomes, path.name) as outcome:
                fcntl.lockf(outcome, fcntl.LOCK_SH | fcntl.LOCK_NB)
                outcome.seek(-1, os.SEEK_END)
                if outcome.read(1) != b"\0":
                    return True
        return False

    def tell(self, event: Event) -> None:
        with self.events.open("a") as stream:
            stream.write(json.dumps(event) + "\n")


CHANNELS = Channels(Path("/run/wiretrain"))
