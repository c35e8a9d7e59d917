"""Runs one step of the planner for the whole fleet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..plugin_utils.action import Action, Result
from ..plugin_utils.run import Run
from ..plugin_utils.steps import doctor, job, mesh, survey


class ActionModule(Action):
    _VALID_ARGS = frozenset({"step", "goal"})
    _requires_connection = False

    def perform(self, args: dict[str, Any]) -> Result:
        step, goal = args["step"], args.get("goal", "")
        steps: dict[str, Callable[[Run], Result]] = {
            "inventory": lambda run: survey.inventory(run, goal),
            "hosts": lambda run: survey.surveyed(run, goal),
            "teardown": survey.teardown,
            "table": lambda run: mesh.table(run, keys_only=False),
            "keys": lambda run: mesh.table(run, keys_only=True),
            "probes": mesh.probes,
            "verify": mesh.verify,
            "launch": job.plan,
            "locate": job.locate,
            "summary": job.summarize,
            "status": job.status,
            "examination": doctor.examination,
            "load": doctor.load,
            "diagnosis": doctor.diagnosis,
        }
        with_endpoints = step == "table" or goal in survey.CHECKED_GOALS
        result = steps[step](Run(self.task_vars, self._templar, with_endpoints=with_endpoints))
        if published := result.pop("publish", None):
            result["ansible_stats"] = {"data": published, "per_host": False, "aggregate": False}
        return result
