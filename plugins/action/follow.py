"""Follows a launch on one node, and shows its progress and output as they come."""

from __future__ import annotations

import time
from typing import Any

from ansible.errors import AnsibleConnectionFailure

from ..module_utils.formats import JobRecord, is_active
from ..plugin_utils import events
from ..plugin_utils.action import Action, Result

POLL_SECONDS = 15
RECONNECT_SECONDS = 60


class ActionModule(Action):
    _VALID_ARGS = frozenset({"name", "job", "launch", "until", "output", "progress", "pause"})

    def perform(self, args: dict[str, Any]) -> Result:
        question = {"name": args["name"], **args["job"], "launch": args["launch"], "query": "log"}
        # A call takes CPU time from workers that are loading torch. A long start still shows at each poll.
        is_watched = args.get("progress") or args["until"] == "running"
        question["quiet_in"] = ["starting"] if is_watched else ["starting", "running", "restarting"]
        cursor, seen = [0, 0] if args["output"] else None, None
        while True:
            wait = 0 if args["until"] == "now" else POLL_SECONDS
            answer = self._ask({**question, "cursor": cursor, "seen": seen, "wait": wait})
            job: JobRecord | None = answer["job"]
            if answer["text"]:
                cursor = answer["cursor"]
                events.log(self.host, answer["text"])
            if job and is_active(job) and job["detail"] != seen and args.get("progress"):
                events.say(f"Job '{job['name']}' is {job['state']}: {job['detail']}.")
            seen = job and job["detail"]
            if args["until"] == "running" and job and job["state"] == "running":
                return {"job": job}
            if not is_active(job) or args["until"] == "now":
                if not answer["more"]:
                    return {"job": job}
            elif answer["text"] and not answer["more"]:
                time.sleep(float(args.get("pause", 0)))  # Each call costs the host some CPU.

    def _ask(self, question: dict[str, Any]) -> Result:
        """A job may run for days.

        A lapse of SSH says nothing about it, and it may outlive its node's restart.
        """
        deadline = None
        while True:
            late = deadline is not None and time.monotonic() > deadline
            try:
                answer = self.call("job_info", **question)
                job = answer["job"]
                if late or not (
                    question["wait"] and job and job["state"] == "unknown" and job["restarts_left"]
                ):
                    return answer
            except AnsibleConnectionFailure:
                if late:
                    raise
            deadline = deadline or time.monotonic() + RECONNECT_SECONDS
            time.sleep(2)
