"""What a run has learnt so far, gathered from the results that its tasks have registered."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ansible.template import Templar
from ansible.utils.vars import transform_to_native_types

from ..module_utils.survey import Survey
from .inventory import Inventory


class Run:
    def __init__(self, task_vars: Mapping[str, Any], templar: Templar, *, with_endpoints: bool) -> None:
        self.inventory = Inventory(task_vars, templar)
        self.fleet = self.inventory.fleet(with_endpoints=with_endpoints)
        self.check_mode = bool(task_vars["ansible_check_mode"])
        self._task_vars = task_vars
        still_in, ever_in = (
            set(task_vars[name]) for name in ("ansible_play_hosts", "ansible_play_hosts_all")
        )
        self.in_play = [name for name in self.fleet.hosts if name in still_in]
        self.outside_play = [name for name in self.fleet.hosts if name not in ever_in]

    @property
    def inventory_sources(self) -> list[str]:
        return list(self._task_vars.get("ansible_inventory_sources", []))

    def result(self, register: str) -> Any:
        """Of a task that ran once for all hosts."""
        return transform_to_native_types(self._task_vars.get(register, {}))

    def results(self, register: str) -> dict[str, Any]:
        """Of a task that ran on each host, without those that skipped it."""
        hostvars = self._task_vars["hostvars"]
        found = {name: hostvars.raw_get(name).get(register) for name in self.fleet.hosts}
        return {name: transform_to_native_types(r) for name, r in found.items() if r and not r.get("skipped")}

    @cached_property
    def readings(self) -> dict[str, Any]:
        """What the facts module returned, also for hosts outside --limit."""
        loops = self.results("wiretrain_outside").values()
        outside = {result["item"]: result for loop in loops for result in loop["results"]}
        return outside | self.results("wiretrain_facts")

    @cached_property
    def surveys(self) -> dict[str, Survey]:
        """The latest of each host that has answered, in the fleet's order."""
        readings = self.readings | self.results("mesh_switched") | self.results("wiretrain_probe")
        return {
            name: readings[name]["survey"] for name in self.fleet.hosts if "survey" in readings.get(name, {})
        }

    @cached_property
    def available(self) -> dict[str, Survey]:
        """The surveys of the hosts that this run works on."""
        return {name: self.surveys[name] for name in self.in_play if name in self.surveys}

    def absence(self, name: str) -> str:
        """Why a host is not available."""
        reading = self.readings.get(name, {})
        if reading.get("unreachable"):
            return "unreachable"
        return "outside --limit" if name in self.result("wiretrain_inventory")["outside"] else "failed"
