"""Which launches a verb means: those of the folder that it is run in, if that has any."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from ...module_utils.contract.errors import WiretrainError, listed
from ...module_utils.contract.jobs import FINAL_STATES, Named, describe_job, each_launch
from ...module_utils.contract.runs import JobRun
from ...module_utils.contract.survey import Survey
from . import history, tenants, wording

T = TypeVar("T", bound=Named)


def own(launches: Iterable[T], folder: str) -> list[T]:
    return [each for each in launches if each.get("folder") == folder]


def has_launched(surveys: Mapping[str, Survey], name: str | None) -> bool:
    """Whether the folder that has asked for these surveys ever has, under this name if one is given."""
    return any(name in (None, each) for survey in surveys.values() for each in survey["own_names"])


def meant(launches: Iterable[T], surveys: Mapping[str, Survey], folder: str, name: str | None) -> list[T]:
    """A folder that has launched nothing of the kind means anyone's, as any machine can take over."""
    named = [each for each in launches if name in (None, each["name"])]
    return own(named, folder) if own(named, folder) or has_launched(surveys, name) else named


def meant_runs(surveys: Mapping[str, Survey], folder: str, name: str | None, *, alone: bool) -> list[JobRun]:
    """This folder's runs, or else one of anyone's. The last is the running one, or else the newest.

    With `alone`, it refuses to choose among other folders' running jobs.
    """
    running = {job["launch"] for job in tenants.running(surveys)}
    runs = sorted(history.runs(surveys, name), key=lambda run: run.job["launch"] in running)
    if mine := [run for run in runs if folder in run.folders]:
        return mine
    if queued := own((each for each in tenants.waiting(surveys) if name in (None, each["name"])), folder):
        raise WiretrainError(f"Nothing of this folder has begun yet: {describe_job(queued[0])} is queued.")
    named = f" named '{name}'" if name else ""
    if has_launched(surveys, name):
        raise WiretrainError(
            f"{listed(surveys)}: no run{named} of this folder is left. "
            f"For another's, run {wording.verb('jobs')}, and {wording.give('wiretrain_launch=N')}."
        )
    if not runs:
        raise WiretrainError(f"No job{named} has run on {listed(surveys)}.")
    if alone:
        _require_one([run.job for run in runs if run.job["launch"] in running])
    return runs[-1:]


def to_stop(
    surveys: Mapping[str, Survey], folder: str, *, name: str | None, launch: str | None, preferred: str | None
) -> list[Named]:
    """One launch, or all that one folder has under `name`. `preferred` is the name in the settings."""
    records = each_launch((host, survey["job"]) for host, survey in surveys.items() if _is_unfinished(survey))
    queued, running = tenants.waiting(surveys), tenants.running(surveys)
    unfinished: list[Named] = [*records, *queued]
    if launch:
        found = [each for each in unfinished if history.is_called(each["launch"], launch)]
        found = [each for each in found if name in (None, each["name"])]
        _require_one(found)
    elif name:
        found = meant(unfinished, surveys, folder, name)
        _require_one(list({each.get("folder"): each for each in found}.values()))
    else:
        found = meant(unfinished, surveys, folder, None)
        found = [each for each in found if each["name"] == preferred] or found
        _require_one(list({each.get("folder"): each for each in found}.values()))
        live = {job["launch"] for job in running}
        found = [e for e in found if e["launch"] in live] or [e for e in found if e not in queued] or found
        _require_one(found)
    if not found and (running or queued):
        raise nothing_runs(surveys, name, launch)
    return found


def nothing_runs(
    surveys: Mapping[str, Survey], name: str | None, launch: str | None = None
) -> WiretrainError:
    what = f" with the launch {launch}" if launch else f" named '{name}'" if name else ""
    whose = " of this folder" * (not launch and has_launched(surveys, name))
    others: list[Named] = [*tenants.running(surveys), *tenants.waiting(surveys)]
    left = listed(f"'{each['name']}' (launch {each['launch']})" for each in others)
    return WiretrainError(f"No job{what}{whose} is running{f', and {left} was left alone' * bool(left)}.")


def _is_unfinished(survey: Survey) -> bool:
    return survey["job"] is not None and survey["job"]["state"] not in FINAL_STATES


def _require_one(launches: Sequence[Named]) -> None:
    if len(launches) > 1:
        each = listed(f"'{job['name']}' (launch {job['launch']}, by {job['started_by']})" for job in launches)
        raise WiretrainError(
            f"There are several jobs: {each}. Say which, with "
            f"{wording.option('job_name=NAME')} or {wording.option('wiretrain_launch=N')}."
        )
