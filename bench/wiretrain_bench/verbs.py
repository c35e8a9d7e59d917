"""A day's verbs in their usual order, typed and as playbooks, on a usual fleet and on ten times that."""

from __future__ import annotations

import json
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from wiretrain_lab import Lab

from .results import Row
from .rig import JOBS, Rig, timed


class Verb(NamedTuple):
    measure: str
    words: tuple[str, ...]
    playbook: str
    variables: Mapping[str, Any] = {}

    def seconds(self, rig: Rig, front: str, **variables: Any) -> float:
        variables |= self.variables
        if front == "playbook":
            return rig.play(self.playbook, **variables)
        options = ["-i", str(rig.inventory), "-e", json.dumps(variables)]
        return timed(["wiretrain", *self.words, *options], rig.lab.folder)


# The job loads no torch, as the lab's hosts would do that on the same cores, one after the other.
JOB = {"job_src": str(JOBS), "job_command": "echo ready; sleep 3600", "job_wait": False}
DAY = (
    Verb("plan", ("plan",), "plan"),
    Verb("up, on bare hosts", ("up",), "provision"),
    Verb("up, with nothing to change", ("up",), "provision"),
    Verb("push", ("push", str(JOBS)), "push", {"push_src": str(JOBS)}),
    Verb("train, detached", ("train",), "train", JOB),
    *(Verb(name, (name,), name) for name in ("status", "jobs", "logs", "stacks")),
    Verb("doctor, beside the job", ("doctor",), "doctor"),
    Verb("rotate-keys", ("rotate-keys",), "rotate_keys"),
    *(Verb(name, (name,), name) for name in ("stop", "fetch", "clean")),
    Verb("down", ("down", "--yes"), "teardown", {"mesh_teardown": True}),
)


def part(lab: Lab, repeats: int) -> Iterator[Row]:
    """The large fleet has one day for each front."""
    for size, days in ((3, repeats), (30, 1)):
        rig = Rig(lab, size)
        runs: defaultdict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for front in ("command", "playbook") * days:
            with rig.cleared():
                name = uuid.uuid4().hex[:8]
                for verb in DAY:
                    runs[verb.measure][front].append(verb.seconds(rig, front, job_name=name))
                runs["ansible -m ping"][front].append(rig.ping())
        yield from (Row(f"{measure}, {size} hosts, s", fronts) for measure, fronts in runs.items())
