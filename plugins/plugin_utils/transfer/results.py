"""A job's folder of results. The newest run lies at its top, and each of the others in `earlier/`."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

from ...module_utils.contract.documents import Document, Format
from ...module_utils.contract.jobs import RUN_MARK, name_of
from . import checkpoint
from .download import EARLIER, move_aside


class Label(TypedDict):
    """Says which run a folder of results is from."""

    run: str
    launch: str  # Its last.
    number: int
    command: str


class Place(NamedTuple):
    folder: Path
    made_way: Path | None  # Where the results of another run have gone.


LABEL, LABEL_FILE = Format(Label, mode=0o644), "run.json"


def last_number(job_folder: Path) -> int:
    """The highest among the launches whose logs are there, which may be from another fleet."""
    numbers = (path.name.partition("-")[0] for path in job_folder.glob("*/logs/*-*"))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def runs_in(results_dir: str) -> set[str]:
    """Those that are here now. The hosts remember a fetch, also of results that were deleted since."""
    root = Path(results_dir).expanduser()
    paths = (*root.glob(f"*/{LABEL_FILE}"), *root.glob(f"*/{EARLIER}/*/{LABEL_FILE}"))
    return {label["run"] for path in paths if (label := LABEL.at(path).salvage())}


@contextmanager
def place_of(job_folder: Path, label: Label, *, newest: Label) -> Iterator[Place]:
    """The run's folder, which no other fetch moves while the block lasts. `newest` is being fetched too."""
    job_folder.mkdir(parents=True, exist_ok=True)
    made_way = None
    with (job_folder / ".lock").open("w+") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        if _outranks(newest, _on_top(job_folder, newest)):
            fcntl.flock(lock, fcntl.LOCK_EX)
            if _outranks(newest, top := _on_top(job_folder, newest)):
                made_way = _put_on_top(job_folder, newest, top)
            fcntl.flock(lock, fcntl.LOCK_SH)
        top = _on_top(job_folder, newest)
        folder = job_folder if top and top["run"] == label["run"] else _aside(job_folder, label)
        folder.mkdir(parents=True, exist_ok=True)
        if _label_in(folder).salvage() != label:
            _label_in(folder).write(label)
        yield Place(folder, made_way)


def _outranks(label: Label, top: Label | None) -> bool:
    if top is None:
        return True
    return top["run"] != label["run"] and (label["number"], label["launch"]) > (top["number"], top["launch"])


def _on_top(job_folder: Path, namesake: Label) -> Label | None:
    """Results without a label are from release 0.4.0, to which all launches of a name were one run."""
    if (label := _label_in(job_folder).salvage()) or not _results_in(job_folder):
        return label
    return Label(run=name_of(namesake["run"]), launch="", number=last_number(job_folder), command="")


def _put_on_top(job_folder: Path, label: Label, top: Label | None) -> Path | None:
    """The top's label changes only once the top is empty, so an interruption never mixes two runs."""
    aside = top and _aside(job_folder, top)
    if top and aside:
        aside.mkdir(parents=True, exist_ok=True)
        _label_in(aside).write(top)
        for path in _results_in(job_folder):
            move_aside(path, aside / path.name)
    _label_in(job_folder).write(label)
    for path in _results_in(before := _aside(job_folder, label)):
        path.rename(job_folder / path.name)
    _label_in(before).delete()
    with suppress(OSError):  # The user has files of their own there.
        before.rmdir()
    return aside


def _results_in(folder: Path) -> list[Path]:
    """The checkpoint and the hosts' folders. Anything else is the user's, and stays."""
    hosts = {path.parent for area in ("logs", "output") for path in folder.glob(f"*/{area}")}
    return sorted(
        {*hosts, *folder.glob(checkpoint.NAME), *folder.glob(checkpoint.CONTENTS_FILE)} - {folder / EARLIER}
    )


def _aside(job_folder: Path, label: Label) -> Path:
    return job_folder / EARLIER / (label["run"].partition(RUN_MARK)[2] or "first")


def _label_in(folder: Path) -> Document[Label]:
    return LABEL.at(folder / LABEL_FILE)
