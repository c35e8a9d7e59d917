"""Which runs and datasets a cleaning removes, and why the others stay."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import NamedTuple

from ...module_utils.contract.errors import WiretrainError, listed
from ...module_utils.contract.jobs import FINAL_STATES, describe_job, run_of
from ...module_utils.contract.runs import JobRun
from ...module_utils.contract.survey import Survey, Usage
from . import history, tenants, wording


class Fate(NamedTuple):
    run: JobRun
    bytes: int
    unfetched: list[str]
    stays_because: str | None


def usages(surveys: Mapping[str, Survey]) -> dict[str, Usage]:
    return {host: survey["usage"] for host, survey in surveys.items() if survey["usage"]}


def fates(
    surveys: Mapping[str, Survey],
    folder: str,
    here: Container[str],
    *,
    name: str | None = None,
    launch: str | None = None,
) -> list[Fate]:
    """A name is only a label, so it gives up unfetched results only if they are this folder's own.

    `here` are the runs whose results the folder has now.
    """
    runs, used = history.runs(surveys), usages(surveys)
    wanted = run_of(history.find(history.launches(surveys), launch)) if launch else None
    if (name or wanted) and not any(_is_named(run, name, wanted) for run in runs):
        what = f"of launch {launch}" if launch else f"named '{name}'"
        raise WiretrainError(f"The hosts hold no run {what}.")
    found = []
    for run in runs:
        parts = [used[host]["runs"][run.id] for host in run.held if run.id in used[host]["runs"]]
        unfetched = list(dict.fromkeys(file for part in parts for file in part["unfetched"]))
        why, is_own = _in_use(run, surveys), run.folders == {folder}
        if is_own and not unfetched and run.id not in here:
            unfetched = ["what was deleted from the results folder"]
        if (name or wanted) and not _is_named(run, name, wanted):
            why = "it is not named"
        elif not (why or wanted or (name and is_own)):
            why = _still_wanted(run, unfetched, is_own=is_own)
            why = why or (None if name or run.folders else "an earlier release did not record its owner")
        found.append(Fate(run, sum(part["bytes"] for part in parts), unfetched, why))
    return found


def check_dataset(surveys: Mapping[str, Survey], name: str) -> None:
    """wiretrain cannot tell which datasets a job reads, so each that it sees counts."""
    if not any(name in survey["datasets"] for survey in surveys.values()):
        raise WiretrainError(f"The hosts hold no dataset named {name}.")
    holding = {host: survey for host, survey in surveys.items() if name in survey["datasets"]}
    jobs = [describe_job(job) for job in tenants.running(holding)]
    jobs += [f"the queued launch {each['launch']}" for each in tenants.waiting(holding)]
    if jobs:
        raise WiretrainError(
            f"The dataset {name} stays, as {listed(jobs)} may read it. "
            f"Wait for that, or run {wording.verb('stop')}."
        )


def _is_named(run: JobRun, name: str | None, run_id: str | None) -> bool:
    return name in (None, run.job["name"]) and run_id in (None, run.id)


def _still_wanted(run: JobRun, unfetched: list[str], *, is_own: bool) -> str | None:
    if unfetched:
        return f"{'this folder' if is_own else 'its owner'} has not fetched {listed(unfetched)}"
    return "its owner may resume it" if run.is_resumable and not is_own else None


def _in_use(run: JobRun, surveys: Mapping[str, Survey]) -> str | None:
    """A launch on a node that is down goes on when the node is back."""
    current = (survey["job"] for survey in surveys.values())
    if any(job and run_of(job) == run.id and job["state"] not in FINAL_STATES for job in current):
        return "it has not ended"
    namesakes = (each for each in tenants.waiting(surveys) if each["name"] == run.job["name"])
    if any(each["continues"] or each["identity"] == run.job["identity"] for each in namesakes):
        return "a queued launch may continue it"
    return None
