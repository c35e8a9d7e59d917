"""What the user is told of a job and of the fleet."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...module_utils.contract.errors import WiretrainError, listed
from ...module_utils.contract.jobs import JobRecord, is_active, term_of
from ..planner import history, pace, placement, tenants, wording
from ..planner.problems import Problems
from ..planner.status import fleet_status
from ..report import overview
from .context import Outcome, Run
from .record import Fetched

Records = dict[str, JobRecord | None]


def summarize(run: Run) -> Outcome:
    followed, fetched = run.record.followed.read(run.fleet.hosts), run.record.fetched.read(run.fleet.hosts)
    job, warnings = tenants.best_record(followed), Problems()
    for name, record in followed.items():
        if record and record["warning"]:
            warnings.add(name, record["warning"])
    run.console.warn(warnings.lines())
    by_run: dict[str, dict[str, Fetched]] = {}
    for host, each in ((host, each) for host, found in fetched.items() for each in found):
        by_run.setdefault(each["label"]["run"], {})[host] = each
    ordered = sorted(by_run.values(), key=lambda parts: next(iter(parts.values()))["label"]["number"])
    blocks = list(_progress(job, followed) if job else ())
    for parts in ordered:
        if parts is ordered[-1] or any(each["fetched"] for each in parts.values()):
            blocks += [*([] if followed else _origin(parts)), *_results(parts, ordered)]
    run.console.say(overview.plain(blocks))
    outcome: Outcome = {"publish": {"wiretrain_job": job}}
    if followed and (job is None or job["state"] == "unknown"):
        outcome["failure"] = f"No node can say how the job is doing. See {wording.verb('status')}."
    elif job and job["failure"]:
        outcome["failure"] = "\n".join(filter(None, _failure(run, job, followed)))
    return outcome


def jobs(run: Run) -> Outcome:
    if not run.surveys:
        raise WiretrainError("No host answers, and only the hosts know which jobs have run.")
    found, queue = history.launches(run.surveys), tenants.queue(run.surveys)
    remarks = history.remarks_by_launch(run.surveys)
    blocks = [block for job in found for block in (*overview.job(job), *remarks[job["launch"]])]
    blocks += map(overview.queued, queue)
    run.console.say(overview.plain(blocks) or overview.NO_JOB)
    return {"publish": {"wiretrain_jobs": history.document(found, queue, remarks, run.folder)}}


def status(run: Run, name: str | None = None) -> Outcome:
    """With a `name`, the job is the latest of that name."""
    failures = {host: each["message"] for host, each in run.absences.items() if each["why"] == "failed"}
    document = fleet_status(run.fleet, run.surveys, failures, job_name=name)
    document["nodes"] = [node for node in document["nodes"] if node["host"] not in run.outside_play]
    run.console.say(overview.plain(overview.status(document)))
    return {"publish": {"wiretrain_status": document}}


def hint_at_left_out(output: str, left_out: list[str]) -> str:
    """A script that fails over a file which was never sent gives no clue why it is missing."""
    for name in left_out:
        ending = r"(/|['\"])" if name.endswith("/") else r"(?![\w.])"
        if re.search(rf"(^|[\s'\"=]|\./|/job/src/){re.escape(name.rstrip('/'))}{ending}", output):
            return (
                f"{name} was left out of job_src. If it is ignored or private, job_include sends it. "
                f"For data, see {wording.verb('push')}."
            )
    return ""


def _progress(job: JobRecord, followed: Records) -> Iterator[overview.Block]:
    yield from overview.job(job)
    known = {name: each if each and each["state"] != "unknown" else None for name, each in followed.items()}
    yield from dict.fromkeys(each["start"] for each in known.values() if each and "start" in each)
    yield from history.remarks(known, warnings=False)
    paces = {name: each["pace"] for name in job["nodes"] if (each := followed.get(name)) and "pace" in each}
    if "lives" not in job and (found := pace.explain(job["name"], paces)):
        yield found["description"]
    if is_active(job):
        yield f"It needs no controller. Run the same command to attach, or {wording.verb('stop')} to stop it."


def _origin(fetched: dict[str, Fetched]) -> Iterator[overview.Block]:
    """Which launch some results are from, for a user who has not watched it."""
    records: Records = {host: each["job"] for host, each in fetched.items()}
    if job := tenants.best_record(records):
        yield from overview.job(job)
    if command := next(iter(fetched.values()))["label"]["command"]:
        yield f"It ran {command}"
    yield from history.remarks(records)


def _results(fetched: dict[str, Fetched], all_runs: list[dict[str, Fetched]]) -> Iterator[str]:
    results, left = list(fetched.values()), Problems()
    count, size = sum(each["fetched"] for each in results), sum(each["bytes"] for each in results)
    yield f"Results are in {results[0]['folder']}: {count} new file(s), {size / 1e6:.1f} MB."
    if island := max((term_of(each["job"]), each["job"].get("result", "")) for each in results)[1]:
        yield f"The job's result is that of {island}. What the other islands wrote is unfinished."
        if island not in fetched and not any(each["checkpoint"] for each in results):
            yield f"Nothing has come from {island}, so any checkpoint there is an older one. Fetch again."
    for folder in sorted({folder for each in results for folder in each["earlier"]}):
        yield f"Files of an earlier launch that were replaced since are in {folder}."
    if fetched is all_runs[-1]:
        moved = {each["made_way"] for parts in all_runs for each in parts.values() if each["made_way"]}
        yield from (f"The results of the run before are now in {folder}." for folder in sorted(moved))
    for name, result in fetched.items():
        if result["checkpoint"]:
            yield f"The checkpoint is in {result['checkpoint']}."
        if result["picture"]:
            yield f"Drew {result['picture']}."
        for reason, files in result["left"].items():
            left.add(name, f"({reason}): {files}")
    yield from (f"Left on {listed(hosts)} {files}" for hosts, files in left.items())


def _failure(run: Run, job: JobRecord, followed: Records) -> Iterator[str]:
    """The cause, the job's last output as it wrote it, and what to do."""
    failure, code = job["failure"], run.record.start.read()["source"]
    assert failure is not None
    yield f"The job '{job['name']}' failed. {overview.detail(job)}"
    yield failure["output"].rstrip()
    if hint := hint_at_left_out(failure["output"], code["left_out"] if code else []):
        yield hint
    elif "ModuleNotFoundError" in job["detail"] + failure["output"]:
        yield "If the image lacks that package, name a requirements file in node_requirements."
    answering = {name for name, record in followed.items() if record and record["state"] != "unknown"}
    lost = [name for name in job["hosts"] if name not in answering and name not in run.outside_play]
    # A record of release 0.4.0 or earlier has no reason code, and names the silent host as the culprit.
    reason = failure.get("reason", "silent" if failure["host"] in lost else None)
    if job.get("reason") == "no_majority":
        yield (
            "The hosts that it lost may have elected another leader, and still be training. "
            f"See {wording.verb('status')} before you start the job again."
        )
    if lost and reason in ("silent", "no_majority"):
        yield placement.going_on_without(run.fleet, job["hosts"], lost)
