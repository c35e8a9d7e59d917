"""Runs one step of the planner for the whole fleet."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from ..module_utils.contract.published import Published
from ..plugin_utils.adapter.action import Action, Arguments, Result, publishing
from ..plugin_utils.run import doctor, job, mesh, summary, survey
from ..plugin_utils.run.context import Run


class ActionModule(Action, options=("step", "goal"), connects=False):
    def perform(self, args: Arguments) -> Result:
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
            "summary": summary.summarize,
            "status": summary.status,
            "examination": doctor.examination,
            "load": doctor.load,
            "diagnosis": doctor.diagnosis,
        }
        with_endpoints = step == "table" or goal in survey.CHECKED_GOALS
        result = dict(steps[step](self.whole_run(with_endpoints=with_endpoints)))
        published = cast(Published | None, result.pop("publish", None))
        return {**result, **publishing(published)} if published else result
