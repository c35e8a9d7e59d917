"""Follows a launch on one node, and shows its progress and output as they come."""

from __future__ import annotations

import time
from typing import cast

from ..module_utils.contract.jobs import FINAL_STATES, JobRecord, is_active
from ..module_utils.contract.schema import expect
from ..module_utils.contract.transfers import Tail, Turn, Watch
from ..plugin_utils.adapter import events
from ..plugin_utils.adapter.action import Action, Arguments, Result, T, Unreachable
from ..plugin_utils.planner import wording

POLL_SECONDS = 15
RECONNECT_SECONDS = 60
REBOOT_SECONDS = 300


class ActionModule(
    Action, options=("name", "job", "launch", "until", "output", "progress", "pause", "keep_up")
):
    def perform(self, args: Arguments) -> Result:
        if args["until"] == "dequeued":
            self._await_turn(args)
            return {}
        followed = self.record.followed[self.host]
        followed.write(None)  # If the host is lost meanwhile, the summary must not take that for a success.
        job = self._follow(args)
        followed.write(job)
        return {"job": job}

    def _await_turn(self, args: Arguments) -> None:
        question = {"name": args["name"], **args["job"], "launch": args["launch"], "query": "queue"}
        seen = None
        while True:
            detail = self._ask(Turn, {**question, "seen": seen, "wait": POLL_SECONDS}, REBOOT_SECONDS)[
                "detail"
            ]
            if detail is None:
                return
            if detail and detail != seen:
                events.say(f"Job '{args['job']['job_name']}' is queued: {detail}.")
            seen = detail

    def _follow(self, args: Arguments) -> JobRecord | None:
        watch = expect(Watch, args["job"], "the job")
        question = {"name": args["name"], **watch, "launch": args["launch"], "query": "log"}
        question["keep_up"] = bool(args.get("keep_up"))
        speaks = args.get("progress")
        cursor, seen = [0, 0] if args["output"] else None, None
        bars: dict[str, str] | None = {} if args["output"] and events.redraws() else None
        while True:
            # Each call takes CPU time from workers that are loading torch, so a job's start is shown only
            # when a poll ends anyway.
            is_watched = speaks or args["until"] == "running"
            question["quiet_in"] = ["starting"] if is_watched else ["starting", "running", "restarting"]
            wait = 0 if args["until"] == "now" else POLL_SECONDS
            question |= {"cursor": cursor, "seen": seen, "wait": wait, "bars": bars}
            answer = self._ask(Tail, question, RECONNECT_SECONDS)
            job = answer["job"]
            if is_active(job):
                self.record.job_seen.write(None)
            elif job and job["state"] in FINAL_STATES:
                self.record.job_seen.delete()
            if megabytes := answer["skipped_bytes"] / 1e6:
                events.say(
                    f"{self.host}: skipped {megabytes:.1f} MB of log to keep up. "
                    f"{wording.verb('logs')} shows it."
                )
            if answer["text"] or answer["skipped_bytes"]:
                cursor = answer["cursor"]
            if answer["text"]:
                events.log(self.host, answer["text"])
            if bars is not None and bars != answer["bars"]:
                events.draw(self.host, bars := answer["bars"])
            if job and "office" in job and "progress" in args:  # The first leader's host may be gone.
                speaks = job["leader"] == self.host
            if job and is_active(job) and job["detail"] != seen and speaks:
                events.say(f"Job '{job['name']}' is {job['state']}: {job['detail']}.")
            seen = job["detail"] if job else None
            if args["until"] == "running" and job and job["state"] == "running":
                return job
            if not is_active(job) or args["until"] == "now":
                if not answer["more"]:
                    return job
            elif (answer["text"] or bars) and not answer["more"]:
                time.sleep(float(args.get("pause", 0)))  # Each call costs the host some CPU.

    def _ask(self, kind: type[T], question: Arguments, seconds: int) -> T:
        """Ask again for `seconds` if SSH fails or the node restarts, as the job may outlive either.

        While the job goes on elsewhere there is no limit, as it may take this host back.
        """
        deadline = None
        while True:
            is_overdue = deadline is not None and time.monotonic() > deadline
            late = is_overdue and not self.record.job_seen.is_newer_than(RECONNECT_SECONDS)
            try:
                answer = self.call("job_info", kind, **question)
                job = cast(JobRecord | None, answer.get("job"))
                may_return = question["wait"] and job and job["state"] == "unknown" and job["restarts_left"]
                if late or not may_return:
                    return answer
            except Unreachable:
                if late:
                    raise
            deadline = deadline or time.monotonic() + seconds
            time.sleep(2)
