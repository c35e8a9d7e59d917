"""All that a step may know. The adapter fills it in from Ansible, and a test by hand."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol, TypedDict

from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.published import PROJECT_FILE, Published
from ...module_utils.contract.state import DataDir
from ...module_utils.contract.survey import Survey
from ...module_utils.contract.transfers import Code
from ..planner.fleet import Fleet
from ..planner.problems import Problems
from .record import Absence, Record

VARIABLES = ("group_vars", "host_vars")  # Ansible reads them beside an inventory, and beside a playbook.


class Console(Protocol):
    def say(self, text: str) -> None: ...

    def warn(self, lines: list[str]) -> None: ...


class Outcome(TypedDict, total=False):
    """What any step may return beside its own orders."""

    changed: bool
    publish: Published
    failure: str  # A later task fails with this, as Ansible publishes nothing from a task that has failed.


@dataclass(frozen=True, kw_only=True)
class Run:
    fleet: Fleet
    record: Record
    console: Console
    check_mode: bool
    in_play: list[str]  # The hosts that this play works on and that have not failed.
    outside_play: list[str]
    inventory_sources: list[str]
    folder: str  # The current one, as the hosts know it.
    private_files: Callable[[], list[str]]  # Those of Ansible's variables, keys and passwords.
    inventory_problems: Problems
    inventory_warnings: Problems
    is_set_for: Callable[[str, str], bool]  # Whether the user has set a host's variable.
    matching: Callable[[str], list[str]]  # The hosts of a pattern.

    def is_set(self, variable: str) -> bool:
        """For one that all hosts agree on."""
        return self.is_set_for(self.fleet.trainers[0].name, variable)

    @cached_property
    def surveys(self) -> dict[str, Survey]:
        """The latest of each host that has answered, also outside --limit, in the fleet's order."""
        return self.record.surveys.read(self.fleet.hosts)

    @cached_property
    def available(self) -> dict[str, Survey]:
        """The surveys of the hosts that this run works on."""
        return {name: self.surveys[name] for name in self.in_play if name in self.surveys}

    @cached_property
    def absences(self) -> dict[str, Absence]:
        return self.record.absences.read(self.fleet.hosts)

    @cached_property
    def outside_limit(self) -> set[str]:
        return set(self.record.start.read()["outside"])

    @property
    def source(self) -> Code:
        if (code := self.record.start.read()["source"]) is None:
            raise WiretrainError("A launch needs a survey with the goal `train` or `site`.")
        return code

    def data_dir(self, host: str) -> str:
        if node := self.surveys[host]["node"]:
            return node["data_dir"]
        return str(
            DataDir.of(self.fleet.settings.mesh_name, self.fleet.hosts[host].settings.node_data_dir).root
        )

    @property
    def kept_home(self) -> set[Path]:
        """What is never sent. The inventory may hold secrets, and a new host in it makes no new job."""
        inventories = [Path(name).resolve() for name in self.inventory_sources]
        variables = [
            each / name for each in (Path.cwd(), *(path.parent for path in inventories)) for name in VARIABLES
        ]
        named = (Path(name).expanduser().resolve() for name in (PROJECT_FILE, *self.private_files()))
        return {*inventories, *variables, *named}

    def absence(self, name: str) -> str:
        """Why a host is not available."""
        if name in self.absences and self.absences[name]["why"] == "unreachable":
            return "unreachable"
        return "outside --limit" if name in self.outside_limit else "failed"
