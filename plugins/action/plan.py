"""Runs one step of the planner for the whole fleet."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from ..module_utils.contract.published import Published
from ..plugin_utils.adapter.action import Action, Arguments, Result, publishing
from ..plugin_utils.run import doctor, job, mesh, push, summary, survey
from ..plugin_utils.run.context import Run


class ActionModule(Action, options=("step", "goal", "launch", "job"), connects=False):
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
            "locate": lambda run: job.locate(run, str(args.get("launch") or "")),
            "stop": lambda run: job.check_stop(run, args["job"]),
            "jobs": summary.jobs,
            "dataset": push.dataset,
            "spread": push.spread,
            "pushed": push.pushed,
            "summary": summary.summarize,
            "status": lambda run: summary.status(run, args.get("job") or None),
            "examination": doctor.examination,
            "load": doctor.load,
            "diagnosis": doctor.diagnosis,
        }
        with_endpoints = step == "table" or goal in survey.CHECKED_GOALS
        result = dict(steps[step](self.whole_run(with_endpoints=with_endpoints)))
        published = cast(Published | None, result.pop("publish", None))
        return {**result, **publishing(published)} if published else result
