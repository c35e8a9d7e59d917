"""Runs one step of the planner for the whole fleet."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from ..module_utils.contract.published import Published
from ..plugin_utils.adapter.action import Action, Arguments, Result, publishing
from ..plugin_utils.run import clean, control, doctor, job, mesh, push, summary, survey
from ..plugin_utils.run.context import Run


class ActionModule(Action, options=("step", "goal", "launch", "job", "hosts", "dataset"), connects=False):
    def perform(self, args: Arguments) -> Result:
        step, goal = args["step"], args.get("goal", "")
        name, launch, dataset = (
            str(args[key]) if args.get(key) else None for key in ("job", "launch", "dataset")
        )
        hosts = given.split(",") if isinstance(given := args.get("hosts", []), str) else given
        steps: dict[str, Callable[[Run], Result]] = {
            "inventory": lambda run: survey.inventory(run, goal),
            "hosts": lambda run: survey.surveyed(run, goal),
            "teardown": clean.teardown,
            "table": lambda run: mesh.table(run, keys_only=False),
            "keys": lambda run: mesh.table(run, keys_only=True),
            "probes": mesh.probes,
            "verify": mesh.verify,
            "launch": job.plan,
            "locate": lambda run: control.locate(run, launch),
            "unfetched": lambda run: control.unfetched(run, launch),
            "clean": lambda run: clean.plan(run, name, launch, dataset),
            "dequeued": lambda run: control.dequeued(run, str(launch)),
            "stop": lambda run: control.stop(run, name, launch),
            "readmit": lambda run: control.readmit(run, name, hosts),
            "stacks": lambda run: control.show_stacks(run, name),
            "jobs": summary.jobs,
            "dataset": push.dataset,
            "spread": push.spread,
            "unchanged": push.unchanged,
            "pushed": push.pushed,
            "summary": summary.summarize,
            "status": lambda run: summary.status(run, name),
            "examination": doctor.examination,
            "load": doctor.load,
            "diagnosis": doctor.diagnosis,
        }
        with_endpoints = step == "table" or goal in survey.CHECKED_GOALS
        result = dict(steps[step](self.whole_run(with_endpoints=with_endpoints)))
        published = cast(Published | None, result.pop("publish", None))
        return {**result, **publishing(published)} if published else result
