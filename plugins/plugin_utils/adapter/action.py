"""What the action plugins have in common."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

from ansible.errors import AnsibleConnectionFailure, AnsibleError
from ansible.utils.vars import transform_to_native_types

from ...module_utils.contract.errors import task_failure
from ...module_utils.contract.published import Published
from ...module_utils.contract.schema import expect
from ...module_utils.contract.transfers import (
    Packing,
    pack_json,
    unpack_json,
)
from ..planner import wording
from ..planner.settings import Settings
from ..run.context import Run
from ..run.record import Record
from ..transfer.source import origin_of
from . import events
from .internals import BareAction, Variables, hosts_matching, scratch_folder
from .inventory import Inventory

T = TypeVar("T", bound=Mapping[str, object])

Arguments = Variables  # A task's, as the user wrote them.
Result = Mapping[str, object]
Unreachable: type[Exception] = AnsibleConnectionFailure
CannotBecome: type[Exception] = AnsibleError  # Ansible has no class of its own for that.


class ModuleFailed(Exception):
    def __init__(self, result: Result) -> None:
        super().__init__(result.get("msg"))
        self.result = result


class Action(BareAction):
    def perform(self, args: Arguments) -> Result:
        raise NotImplementedError

    def run(self, tmp: None = None, task_vars: Variables | None = None) -> dict[str, object]:
        super().run(tmp, task_vars)
        self._variables = task_vars or {}
        try:
            if self.uses_ssh:
                self.adjust_ssh()
            return {"changed": False, **self.perform(transform_to_native_types(self.raw_arguments))}
        except ModuleFailed as failure:
            return dict(failure.result)
        except AnsibleError:
            raise  # Ansible words these itself, and tells an unreachable host by their class.
        except Exception as error:
            return _failed(task_failure(error))
        finally:
            self.remove_remote_files()

    @property
    def host(self) -> str:
        """The host that the task is carried out on."""
        return self.delegate or str(self._variables["inventory_hostname"])

    @property
    def scratch(self) -> Path:
        return scratch_folder()

    @property
    def record(self) -> Record:
        return Record(self.scratch / "wiretrain-run")

    @property
    def carries_by_pipe(self) -> bool:
        """A pod may have no sftp, or print a banner into it."""
        survey = self.record.surveys[self.host]
        return self.uses_ssh and survey.exists() and bool(survey.read()["pod"])

    def own_settings(self) -> Settings:
        """Secrets are read here, so that they are never a task's argument or result."""
        return Inventory(self._variables, self.templar).settings(self.host)

    def whole_run(self, *, with_endpoints: bool) -> Run:
        variables, inventory = self._variables, Inventory(self._variables, self.templar)
        fleet = inventory.fleet(with_endpoints=with_endpoints)
        still_in, ever_in = (
            set(variables[name]) for name in ("ansible_play_hosts", "ansible_play_hosts_all")
        )
        return Run(
            fleet=fleet,
            record=self.record,
            console=events,
            check_mode=bool(variables["ansible_check_mode"]),
            in_play=[name for name in fleet.hosts if name in still_in],
            outside_play=[name for name in fleet.hosts if name not in ever_in],
            inventory_sources=list(variables.get("ansible_inventory_sources", [])),
            folder=origin_of(Path.cwd()),
            private_files=partial(inventory.private_files, fleet.hosts),
            inventory_problems=inventory.problems,
            inventory_warnings=inventory.warnings,
            is_set_for=inventory.is_set,
            matching=partial(hosts_matching, variables),
        )

    def call(self, module: str, answer: type[T], /, **arguments: object) -> T:
        """Run one of the collection's modules on the host. The result also has the keys that Ansible adds."""
        result = self.execute(f"wiretrain.fleet.{module}", arguments, self._variables)
        if result.get("failed"):
            raise ModuleFailed(_failed(result))
        return expect(answer, result, f"what the {module} module returned")

    def call_in_bulk(self, module: str, answer: type[T], lists: Result, /, **arguments: object) -> T:
        """The same, where `lists` or the answer may have many thousand items."""
        packed = self.call(module, Packing, **arguments, packed=pack_json(lists))["packed"]
        return expect(answer, unpack_json(packed), f"what the {module} module returned")


def _failed(result: Result) -> dict[str, object]:
    message = wording.with_remedy(str(result.get("msg", "")), str(result.get("reason")))
    return {**result, "failed": True, "msg": message}


def without(args: Arguments, *names: str) -> Arguments:
    """The arguments for the module, less those that only its action takes."""
    return {name: value for name, value in args.items() if name not in names}


def publishing(published: Published, *, merges: bool = False) -> Result:
    """A result that has the effect of set_stats. With `merges`, each host adds to the same mapping."""
    return {"ansible_stats": {"data": published, "per_host": False, "aggregate": merges}}


def seal(secrets: Mapping[str, str | None]) -> str | None:
    return base64.b64encode(json.dumps(secrets).encode()).decode() if secrets else None
