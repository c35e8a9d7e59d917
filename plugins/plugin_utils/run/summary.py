"""What the user is told of a job and of the fleet."""

from __future__ import annotations

import re
from collections import defaultdict
from datetime import timedelta

from ...module_utils.contract.errors import WiretrainError, listed
from ...module_utils.contract.jobs import (
    JobRecord,
    describe_islands,
    describe_left_out,
    describe_restart,
    is_active,
)
from ...module_utils.contract.published import QueuedJob
from ..planner import history, pace, placement, tenants, wording
from ..planner.problems import Problems
from ..planner.status import fleet_status
from .context import Outcome, Run


def summarize(run: Run) -> Outcome:
    followed, fetched = run.record.followed.read(run.fleet.hosts), run.record.fetched.read(run.fleet.hosts)
    job = tenants.best_record(followed)
    warnings = Problems()
    for name, record in followed.items():
        if record and record["warning"]:
            warnings.add(name, record["warning"])
    run.console.warn(warnings.lines())
    lines = [_headline(job), *_notes(followed)] if job else []
    paces = {name: record["pace"] for name, record in followed.items() if record and "pace" in record}
    if (
        job
        and "lives" not in job
        and (found := pace.explain(job["name"], {n: paces[n] for n in job["nodes"] if n in paces}))
    ):
        lines.append(found["description"])
    if job and is_active(job):
        lines.append(
            f"It needs no controller. Run the same command to attach, or {wording.verb('stop')} to stop it."
        )
    if fetched:
        count = sum(each["fetched"] for each in fetched.values())
        size = sum(each["bytes"] for each in fetched.values())
        folder = next(iter(fetched.values()))["folder"]
        lines.append(f"Results are in {folder}: {count} new file(s), {size / 1e6:.1f} MB.")
        if island := max(fetched.values(), key=lambda each: (each["term"], each["result"] or ""))["result"]:
            lines.append(f"The job's result is that of {island}. What the other islands wrote is unfinished.")
    for folder in sorted({each["earlier"] for each in fetched.values() if each["earlier"]}):
        lines.append(f"Files that an earlier launch had left there were moved to {folder}.")
    left: defaultdict[str, list[str]] = defaultdict(list)
    for name, result in fetched.items():
        lines += [f"The checkpoint is in {result['checkpoint']}."] if result["checkpoint"] else []
        lines += [f"Drew {result['picture']}."] if result["picture"] else []
        for reason, names in result["left"].items():
            left[f"({reason}): {names}"].append(name)
    lines += [f"Left on {listed(hosts)} {files}" for files, hosts in left.items()]
    run.console.say("\n".join(lines))
    outcome: Outcome = {"publish": {"wiretrain_job": job}}
    if followed and (job is None or job["state"] == "unknown"):
        return outcome | {"failure": f"No node can say how the job is doing. See {wording.verb('status')}."}
    if job and job["failure"]:
        message = f"The job '{job['name']}' failed. {job['detail']}\n{job['failure']['output']}"
        code = run.record.start.read()["source"]
        hint = hint_at_left_out(job["failure"]["output"], code["left_out"] if code else [])
        if "ModuleNotFoundError" in message and not hint:
            hint = "\nIf the image lacks that package, name a requirements file in node_requirements."
        if job["failure"]["host"] == job["leader"] and not _is_known(followed.get(job["leader"])):
            hint += "\n" + placement.going_on_without(run.fleet, job["hosts"], [job["leader"]])
        return outcome | {"failure": message.rstrip() + hint}
    return outcome


def jobs(run: Run) -> Outcome:
    if not run.surveys:
        raise WiretrainError("No host answers, and only the hosts know which jobs have run.")
    found, queue = history.launches(run.surveys), tenants.queue(run.surveys)
    run.console.say(
        "\n".join([*map(_headline, found), *map(_describe_queued, queue)]) or "No job has run yet."
    )
    return {"publish": {"wiretrain_jobs": history.document(found, queue)}}


def status(run: Run, name: str | None = None) -> Outcome:
    """With a `name`, the job is the latest of that name."""
    failures = {host: each["message"] for host, each in run.absences.items() if each["why"] == "failed"}
    document = fleet_status(run.fleet, run.surveys, failures, job_name=name)
    document["nodes"] = [node for node in document["nodes"] if node["host"] not in run.outside_play]
    lines = []
    for node in document["nodes"]:
        state = (
            f"up, {node['wireguard']}"
            if node["running"]
            else "no node"
            if node["reachable"]
            else "unreachable"
        )
        shaken = sum(peer["handshake_age_s"] is not None for peer in node["peers"].values())
        lines.append(
            f"{node['host']} {node['address'] or '-'}: {state}; {len(node['gpus'])} GPU(s); {shaken} peer(s) "
            "with a handshake"
        )
    lines += [f"{node['host']}: {problem}" for node in document["nodes"] for problem in node["problems"]]
    if (job := document["job"]) is None:
        lines.append("No job has run yet.")
    elif job["name"] is not None:
        lines += map(_headline, document["jobs"] or [job])
    lines += [f"'{each['name']}': {each['description']}" for each in document["paces"]]
    lines += map(_describe_queued, document["queue"])
    run.console.say("\n".join(lines))
    return {"publish": {"wiretrain_status": document}}


def _is_known(job: JobRecord | None) -> bool:
    return job is not None and job["state"] != "unknown"


def _describe_queued(job: QueuedJob) -> str:
    return f"Job '{job['name']}', launch {job['launch']}: queued ({job['detail']})."


def _notes(followed: dict[str, JobRecord | None]) -> list[str]:
    """What all hosts say alike is said once."""
    hosts: dict[str, list[str]] = {}
    for name, record in followed.items():
        for note in record.get("notes", []) if record else []:
            hosts.setdefault(note, []).append(name)
    return [
        note if len(names) == len(followed) else f"{listed(names)}: {note}" for note, names in hosts.items()
    ]


def hint_at_left_out(output: str, left_out: list[str]) -> str:
    """A script that fails over a file which was never sent gives no clue why it is missing."""
    for name in left_out:
        ending = r"(/|['\"])" if name.endswith("/") else r"(?![\w.])"
        if re.search(rf"(^|[\s'\"=]|\./|/job/src/){re.escape(name.rstrip('/'))}{ending}", output):
            advice = (
                f"If git ignores it, job_include sends it all the same; for data, see {wording.verb('push')}."
            )
            return f"\n{name} was left out of job_src. {advice}"
    return ""


def _headline(job: JobRecord) -> str:
    took = (
        f" after {timedelta(seconds=round(job['ended_at'] - job['started_at']))}" if job["ended_at"] else ""
    )
    headline = f"Job '{job['name']}', launch {job['launch']}: {job['state']}{took} ({job['detail']})."
    stall = [job["stall"]["output"]] if "stall" in job else []
    return "\n".join(
        [
            headline,
            *map(describe_restart, job["restarts"]),
            *describe_left_out(job),
            *describe_islands(job),
            *stall,
        ]
    )
