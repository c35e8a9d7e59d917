"""Whose each dataset is, and which version of it a launch gets."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ...module_utils.contract.datasets import Stored, foreign_source
from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.state import NODE_DATA
from . import wording
from .problems import Problems

NOTHING = Stored(current=None, versions={})


class Choice(NamedTuple):
    versions: dict[str, str]
    warnings: list[str]


def choose(held: Mapping[str, Mapping[str, Stored]], job_text: str) -> Choice:
    """The newest version that all these trainers hold whole.

    Failing that, a host that lacks the newest shows the job no such dataset, so that it never trains on other
    data than its peers. If `job_text` shows that the job needs the dataset, it is refused.
    """
    versions, warnings, problems = {}, Problems(), Problems()
    for name in sorted({name for each in held.values() for name in each}):
        stores = {host: each.get(name, NOTHING) for host, each in held.items()}
        pushes = {
            s["current"]: s["versions"][s["current"]]
            for s in stores.values()
            if s["current"] in s["versions"]
        }
        lacking = {
            version: [h for h, s in stores.items() if version not in s["versions"]] for version in pushes
        }
        best = max(
            pushes, key=lambda v: (not lacking[v], pushes[v]["number"], -len(lacking[v])), default=None
        )
        if best:
            versions[name] = best
        place = NODE_DATA.datasets / name
        found = problems if re.search(rf"{re.escape(str(place))}(?![\w.-])", job_text) else warnings
        if not best:
            found.add((), f"No push of {name} has finished, so there is no {place}. Push it again.")
        elif lacking[best]:
            found.add(lacking[best], f"lacks the last push of {name}, and so has no {place}. Push it again.")
    problems.raise_any()
    return Choice(versions, warnings.lines())


def check_owner(name: str, source: str, held: Mapping[str, Stored]) -> None:
    for stored in held.values():
        if origin := foreign_source(stored, source):
            raise WiretrainError(
                f"The dataset {name} has come from {origin}, and this push would replace it. "
                f"Give yours another name, or {wording.give('push_replace=true')}."
            )


def next_number(held: Mapping[str, Stored]) -> int:
    return 1 + max(
        (push["number"] for each in held.values() for push in each["versions"].values()), default=0
    )
