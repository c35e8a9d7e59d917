"""What takes room in a host's data folder, and its removal."""

from __future__ import annotations

import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from ..contract import holdings, queue_entries
from ..contract.dataset_store import DatasetStore
from ..contract.errors import WiretrainError
from ..contract.files import remove_tree, sync_folder, walk
from ..contract.jobs import JobRecord, run_of
from ..contract.state import DataDir, StateDir
from ..contract.survey import RunUsage, Usage
from ..contract.transfers import NAMED_FILES, Receipt, Receipts
from . import launches

GIVEN_UP_SECONDS = 86400  # An unfinished push that is younger may be running, or about to be resumed.


def usage(state: StateDir, data: DataDir) -> Usage:
    runs, datasets, spare = {}, {}, 0
    for each in holdings.holdings(data, None, ""):
        run = each["run"]
        logs = [data.launch(run, job["launch"]).root for job in _launches(data, run)]
        size = _bytes([*_parts(data, run), data.src(run), *logs], set())
        runs[run] = RunUsage(bytes=size, unfetched=list(islice(_unfetched(data, each["job"]), NAMED_FILES)))
    for store in DatasetStore.all(data):
        counted: set[int] = set()
        unneeded = [
            *map(store.version, store.superseded(launches.pinned(state, store.name))),
            *_given_up(store),
        ]
        needed = [path for path in store.root.glob("*") if path not in unneeded]
        datasets[store.name] = _bytes([store.view, *needed], counted)
        spare += _bytes(unneeded, counted)
    home, code = (_bytes([folder], set()) for folder in (data.home, data.blobs))
    return Usage(runs=runs, datasets=datasets, spare_dataset_bytes=spare, home=home, code=code)


def acknowledge(data: DataDir, run: str, folder: str, receipt: Receipt) -> None:
    if not data.last(run).path.exists():  # It has been removed meanwhile.
        return
    receipts = {**data.receipts_for(run, receipt["launch"]), folder: receipt}
    data.receipts(run).write(Receipts(folders=receipts))
    records = _launches(data, run)
    is_last = bool(records) and records[-1]["launch"] == receipt["launch"]
    has_all = {each for each, its in receipts.items() if not its["left"]}
    if is_last and {job.get("folder", folder) for job in records} <= has_all:
        remove_tree(data.earlier(run))


def remove_runs(state: StateDir, data: DataDir, runs: Mapping[str, str]) -> None:
    """`runs` has the last launch of each. Their launches' records stay, for the history."""
    trash = data.root / "trash"
    remove_tree(trash)
    for run, launch_id in runs.items():
        with queue_entries.locked(state):
            last, active = data.last(run).salvage(), launches.active(state)
            if (last and last["launch"] != launch_id) or (active and run_of(active) == run):
                raise WiretrainError(f"the run of launch {launch_id} has meanwhile gone on. Run again.")
            data.last(run).delete()
            sync_folder(data.jobs / run)
            if data.current_run() == run:
                if data.current_src.exists():
                    data.current_src.rename(data.parked_src(run))
                data.current_output.unlink()
            (trash / run).mkdir(parents=True)
            for path in _parts(data, run):
                path.rename(trash / run / path.name)
        for logs in (data.launch(run, job["launch"]) for job in _launches(data, run)):
            for number in logs.segments():
                logs.segment(number).unlink()
        if not data.logs(run).is_relative_to(data.jobs / run):
            (data.jobs / run).rmdir()
        remove_tree(trash)


def remove_datasets(state: StateDir, data: DataDir, names: Iterable[str]) -> None:
    """Those that are named, and of the others what no job can need."""
    for store in DatasetStore.all(data):
        with store.locked():
            pinned = launches.pinned(state, store.name)
            if store.name in names and pinned:
                raise WiretrainError(f"a job that may read the dataset {store.name} has meanwhile begun.")
            if store.name in names:
                store.remove()
                continue
            store.prune(pinned)
            for path in _given_up(store):
                remove_tree(path)


def _unfetched(data: DataDir, job: JobRecord) -> Iterator[str]:
    """What the folder that has launched it does not have. Someone else's fetch does not count."""
    run = run_of(job)
    receipts = data.receipts_for(run, job["launch"])
    receipt = receipts.get(job["folder"]) if "folder" in job else next(iter(receipts.values()), None)
    yield from receipt["left"] if receipt else ()
    for name, info in data.written(run):
        if stat.S_ISREG(info.st_mode) and (receipt is None or info.st_mtime > receipt["listed_at"]):
            yield name.encode(errors="replace").decode()
    if any(walk(data.earlier(run))):
        yield "earlier/"
    if receipt is None:
        yield "logs/"


def _launches(data: DataDir, run: str) -> list[JobRecord]:
    return [job for job in holdings.launches(data, run) if run_of(job) == run]


def _parts(data: DataDir, run: str) -> list[Path]:
    """The folder of a run from release 0.4.0 also holds the logs of all later runs of its name."""
    return [path for path in (data.jobs / run).iterdir() if path != data.logs(run)]


def _given_up(store: DatasetStore) -> list[Path]:
    return [path for path in store.unfinished() if time.time() - path.stat().st_ctime > GIVEN_UP_SECONDS]


def _bytes(folders: Iterable[Path], counted: set[int]) -> int:
    """A file with several names counts once, and not at all if its inode is in `counted`."""
    size = 0
    for _, info in (file for folder in folders for file in walk(folder)):
        size += 0 if info.st_ino in counted else info.st_blocks * 512
        counted.add(info.st_ino)
    return size
