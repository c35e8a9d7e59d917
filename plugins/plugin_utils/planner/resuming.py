"""Which run and checkpoint a launch starts from, and what the user should know about that."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import NamedTuple

from ...module_utils.contract import runs, world
from ...module_utils.contract.errors import WiretrainError, listed
from ...module_utils.contract.jobs import CheckpointSource, Launch, describe_job
from ...module_utils.contract.mesh import peers_of
from ...module_utils.contract.runs import JobRun
from ...module_utils.contract.survey import Survey
from . import history, tenants, wording
from .settings import Settings

ENDINGS = {"failed": "has failed", "stopped": "was stopped"}


class Start(NamedTuple):
    source: CheckpointSource | None  # None if the launch's own nodes have the best that there is.
    notes: list[str]
    warnings: list[str]


def last_number(surveys: Mapping[str, Survey]) -> int:
    return max(
        [
            *(survey["job"]["number"] for survey in surveys.values() if survey["job"]),
            *(each["number"] for survey in surveys.values() for each in survey["queue"]),
            *(run.last_number for run in history.runs(surveys)),
        ],
        default=0,
    )


def continued(launch: Launch, surveys: Mapping[str, Survey]) -> JobRun | None:
    return runs.continued(launch, history.runs(surveys, launch["name"]))


def require_no_doubt(launch: Launch, surveys: Mapping[str, Survey], *, displaced: set[str]) -> None:
    """A mended job should go on from its checkpoint, and a different job must not. Only the user can tell."""
    last = runs.latest(launch, history.runs(surveys, launch["name"]))
    if launch["resume"] != "auto" or continued(launch, surveys) or not (last and last.is_resumable):
        return
    is_running = any(job["launch"] == last.job["launch"] for job in tenants.running(surveys))
    if is_running and last.job["launch"] not in displaced:
        return
    ending = "is running" if is_running else ENDINGS.get(last.job["state"], "has not finished")
    is_foreign = last.folders and launch.get("folder") not in last.folders
    origin = f"was launched from {listed(sorted(last.folders))}, " if is_foreign else ""
    raise WiretrainError(
        f"This job differs from {describe_job(last.job)}, which {origin}{ending} and has a checkpoint: "
        f"{_changes(last, launch)}. To go on from that checkpoint, {wording.give('job_resume=always')}. "
        f"To begin a new run and leave that one whole, {wording.give('job_resume=never')}."
    )


def plan(launch: Launch, settings: Settings, surveys: Mapping[str, Survey]) -> Start:
    run, notes, warnings = continued(launch, surveys), [], []
    if run and run.job["identity"] != launch["identity"]:
        notes.append(f"It continues the run of {describe_job(run.job)}, although {_changes(run, launch)}.")
    elif run:
        notes.append(f"It continues the run of launch {run.job['launch']}.")
    if run and run.held.keys().isdisjoint(launch["nodes"]) and not runs.best_holder(launch, run):
        warnings.append(f"That run's files are on {listed(run.held)}, so this launch starts without them.")
    if launch["checkpoint_dir"] is None:
        return Start(
            None, [*notes, "job_checkpoint_dir is not set, so wiretrain restores no checkpoint."], warnings
        )
    leader = surveys[launch["leader"]]
    answered = {
        host for s in surveys.values() for host, held in (s["elsewhere"] or {}).items() if held is not None
    }
    peers = peers_of(leader["membership"]) if leader["membership"] else {}
    if silent := [name for name in peers if name not in surveys and name not in answered]:
        warnings.append(
            f"{listed(silent)}: in the mesh, but could not be asked for a checkpoint. If it holds a newer "
            f"one, stop the job, bring it up with {wording.verb('provision')} and run again."
        )
    best, trainers = runs.best_holder(launch, run), world.trainers(launch["nodes"])
    if not (run and best):
        if not settings.job_resume_from:
            return Start(None, notes, warnings)
        seeded = CheckpointSource(host=trainers[0], address=None)
        return Start(seeded, [*notes, f"Sending {settings.job_resume_from}."], warnings)
    if settings.job_resume_from:
        warnings.append(
            "job_resume_from is not used, as the run has a checkpoint. "
            f"To begin a new run from it, {wording.give('job_resume=never')}."
        )
    if "islands" in launch and best in trainers:
        notes.append("Each island resumes from its own checkpoint, and the furthest gives all their weights.")
    else:
        description = run.checkpoints(launch["checkpoint_dir"])[best]["description"]
        notes.append(f"Its checkpoint is on {best}: {description}.")
    addresses = {name: peer["address"] for name, peer in peers.items()}
    addresses |= {name: node["address"] for name, node in launch["nodes"].items()}
    return Start(runs.source_on(best, launch, addresses), notes, warnings)


def changed_data(launch: Launch, surveys: Mapping[str, Survey]) -> list[str]:
    """Data is no part of a job's identity, as wiretrain cannot tell which datasets a script reads."""
    run = continued(launch, surveys)
    before = run.launch.get("datasets", {}) if run and run.launch else {}
    stores = (item for survey in surveys.values() for item in survey["datasets"].items())
    changed = sorted(
        {name for name, stored in stores if name in before and stored["current"] != before[name]}
    )
    advice = f"To train on that from the start, {wording.give('job_resume=never')}."
    return [
        f"The dataset {listed(changed)} has been pushed anew since this run's last launch. {advice}"
    ] * bool(changed)


def command_of(launch: Launch) -> str:
    return " ".join(
        filter(None, [launch.get("shell", "").removesuffix(' "$@"'), shlex.join(launch["command"])])
    )


def _changes(run: JobRun, launch: Launch) -> str:
    before = run.launch or launch
    changes = [
        *[f"its command was `{command_of(before)}`"] * (command_of(before) != command_of(launch)),
        *["the code has changed"] * (before["code"] != launch["code"]),
        *["job_setup has changed"] * (before["setup"] != launch["setup"]),
    ]
    return " and ".join(changes) or "job_env, the image, the compression or torchrun's flags have changed"
