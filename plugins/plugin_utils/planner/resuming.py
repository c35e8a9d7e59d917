"""Which checkpoint a launch starts from, and what the user should know about that."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import NamedTuple

from ...module_utils.contract import world
from ...module_utils.contract.errors import listed
from ...module_utils.contract.holdings import Holding
from ...module_utils.contract.jobs import CheckpointSource, Launch
from ...module_utils.contract.mesh import peers_of
from ...module_utils.contract.survey import Survey
from . import wording
from .settings import Settings


class Start(NamedTuple):
    source: CheckpointSource | None  # None if the launch's own nodes have the best that there is.
    notes: list[str]
    warnings: list[str]


def holdings(surveys: Mapping[str, Survey]) -> dict[str, Holding]:
    """What each host stores of this job, also those mesh members that the inventory does not list."""
    others = (item for survey in surveys.values() for item in (survey["elsewhere"] or {}).items())
    return {name: survey["holding"] for name, survey in surveys.items()} | {
        n: each for n, each in others if each
    }


def last_number(surveys: Mapping[str, Survey]) -> int:
    records = (job for survey in surveys.values() for job in (survey["job"], survey["last_of_name"]) if job)
    held = holdings(surveys).values()
    return max(
        [
            *(job["number"] for job in records),
            *(each["number"] for survey in surveys.values() for each in survey["queue"]),
            *(each["launch"]["number"] for each in held if each["launch"]),
            *(each["checkpoint"]["id"][0] for each in held if each["checkpoint"]),
        ],
        default=0,
    )


def plan(launch: Launch, settings: Settings, surveys: Mapping[str, Survey]) -> Start:
    if launch["checkpoint_dir"] is None:
        return Start(None, ["job_checkpoint_dir is not set, so wiretrain restores no checkpoint."], [])
    leader, held = surveys[launch["leader"]], holdings(surveys)
    trainers = world.trainers(launch["nodes"])
    # Snapshots belong to one folder, so those of another job_checkpoint_dir do not count.
    found = {
        name: checkpoint
        for name, each in held.items()
        if (checkpoint := each["checkpoint"]) and checkpoint["folder"] == launch["checkpoint_dir"]
    }
    warnings = []
    peers = peers_of(leader["membership"]) if leader["membership"] else {}
    if silent := [name for name in peers if name not in held]:
        warnings.append(
            f"{listed(silent)}: in the mesh, but could not be asked for a checkpoint. If it holds a newer "
            f"one, stop the job, bring it up with {wording.verb('provision')} and run again."
        )
    if not found and settings.job_resume_from:
        seeded = CheckpointSource(host=trainers[0], address=None)
        return Start(seeded, [f"Sending {settings.job_resume_from}."], warnings)
    if not found:
        return Start(None, [], warnings)
    trains = set(trainers)
    best = max(found, key=lambda name: (found[name]["id"], name in trains))
    notes = [f"Its checkpoint is on {best}: {found[best]['description']}."]
    if settings.job_resume_from:
        warnings.append(
            "job_resume_from is not used, as the job has a checkpoint. Another job_name would use it."
        )
    if (before := held[best]["launch"]) and (changes := _changes(before, launch)):
        warnings.append(
            f"'{launch['name']}' resumes the checkpoint of launch {before['id']}, although {changes}. "
            "To start afresh, stop it and use another job_name."
        )
    if "islands" in launch and best in trains:
        notes = ["Each island resumes from its own checkpoint, and the furthest gives all their weights."]
    if best in trains:
        return Start(None, notes, warnings)
    members = leader["membership"]["table"]["members"] if leader["membership"] else {}
    return Start(CheckpointSource(host=best, address=members[best]["address"]), notes, warnings)


def _changes(before: Launch, launch: Launch) -> str:
    if before["identity"] == launch["identity"]:
        return ""
    changes = [
        *[f"its command was `{shlex.join(before['command'])}`"] * (before["command"] != launch["command"]),
        *["the code has changed"] * (before["code"] != launch["code"]),
        *["job_setup has changed"] * (before["setup"] != launch["setup"]),
    ]
    return " and ".join(changes) or "job_env, the image, the compression or torchrun's flags have changed"
