"""Finding a job that is already there, to look at it or to change it."""

from __future__ import annotations

from ...module_utils.contract.errors import WiretrainError, listed
from ...module_utils.contract.jobs import JobRecord, describe_job, run_of
from ...module_utils.contract.published import Stacks
from ...module_utils.contract.runs import JobRun
from ..planner import history, ownership, stacks, status, tenants
from ..report import overview
from ..transfer import results
from .context import Outcome, Run
from .job import JobOrders, fetching, label_of, watching, watching_job


class StopOrders(Outcome):
    launches: list[str]


class ReadmitOrders(Outcome):
    hosts: dict[str, list[str]]  # By the leader that is to take them back.


def locate(run: Run, wanted: str | None = None) -> JobOrders:
    """Find the launch whose log to show."""
    job = (
        history.find(history.launches(run.available), wanted) if wanted else _meant(run, alone=False)[-1].job
    )
    remarks = history.remarks_by_launch(run.available).get(job["launch"], [])
    if all(each.id != run_of(job) for each in history.runs(run.available)):
        raise _cleaned_away(job)
    run.console.say("\n".join([f"This is the log of {describe_job(job)}.", *remarks]))
    return watching(run, job["name"], job["launch"], list(run.available))


def unfetched(run: Run, wanted: str | None = None) -> JobOrders:
    """Find the runs to fetch: the one that is meant, and all of this folder's that it does not have yet."""
    if wanted:
        job = history.find(history.launches(run.available), wanted)
        if not (chosen := [each for each in history.runs(run.available) if each.id == run_of(job)]):
            raise _cleaned_away(job)
    else:
        *others, last = _meant(run, alone=True)
        here = results.runs_in(run.fleet.settings.job_results_dir)
        lacking = (each for each in others if each.id not in here or not each.is_fetched_by(run.folder))
        chosen = sorted([*lacking, last], key=lambda each: (each.job["number"], each.job["launch"]))
        if queued := ownership.own(tenants.waiting(run.available), run.folder):
            run.console.say(f"Still queued: launch {listed(each['launch'] for each in queued)}.")
    last_job = chosen[-1].job
    orders = fetching(run, [(label_of(each.job), list(each.held)) for each in reversed(chosen)])
    return watching(run, last_job["name"], last_job["launch"], list(run.available)) | orders


def _cleaned_away(job: JobRecord) -> WiretrainError:
    return WiretrainError(f"The run of launch {job['launch']} has been cleaned away.")


def _meant(run: Run, *, alone: bool) -> list[JobRun]:
    name = run.fleet.settings.job_name if run.is_set("job_name") else None
    return ownership.meant_runs(run.available, run.folder, name, alone=alone)


def dequeued(run: Run, launch: str) -> JobOrders:
    job = next((job for job in history.launches(run.available) if job["launch"] == launch), None)
    if job is None:
        raise WiretrainError(f"Launch {launch} has been taken out of the queue.")
    run.console.say(f"The job '{job['name']}' has begun on {listed(job['hosts'])}.")
    return {"action": "attach", "wait": True, **watching_job(run, job)}


def stop(run: Run, name: str | None, launch: str | None) -> StopOrders:
    """A launch on a node that is down is stopped too, or the node would resume it when it is back."""
    preferred = run.fleet.settings.job_name if run.is_set("job_name") else None
    found = ownership.to_stop(run.available, run.folder, name=name, launch=launch, preferred=preferred)
    chosen, queued = (
        {each["launch"] for each in found},
        {each["launch"] for each in tenants.waiting(run.available)},
    )
    for each in found:
        what = describe_job(each)
        run.console.say(
            f"Taking {what} out of the queue." if each["launch"] in queued else f"Stopping {what}."
        )
    if not found:
        run.console.say("No job is running.")
    if rest := queued - chosen:
        run.console.say(f"{len(rest)} job(s) stay in the queue.")
    jobs = (job for job in tenants.running(run.available) if job["launch"] in chosen)
    if away := [host for job in jobs for host in job["hosts"] if host not in run.available]:
        run.console.warn([f"{listed(away)}: could not be told to stop, and does so once it hears of it."])
    schedulers = {each["scheduler"] for each in tenants.waiting(run.available) if each["launch"] in chosen}
    if away := sorted(schedulers - run.available.keys()):
        run.console.warn(
            [f"{listed(away)}: schedules that job, and does not answer. Stop it again when it is back."]
        )
    return {"launches": sorted(chosen)}


def readmit(run: Run, name: str | None, hosts: list[str]) -> ReadmitOrders:
    jobs = [job for job in _running(run, name) if job.get("left_out")]
    left_out = {host: job["leader"] for job in jobs for host in job["left_out"]}
    if not left_out or set(hosts) - left_out.keys():
        odd = listed(host for host in hosts if host not in left_out) or "any host"
        raise WiretrainError(f"No running job has left out {odd}.")
    if not hosts:
        tenants.require_one(job["name"] for job in jobs)
    orders: dict[str, list[str]] = {}
    for host in hosts or left_out:
        orders.setdefault(left_out[host], []).append(host)
    if away := orders.keys() - run.available.keys():
        raise WiretrainError(f"{listed(away)}: it leads the job, and does not answer.")
    run.console.say(
        f"Taking back {listed(hosts or left_out)}. The job restarts from its checkpoint for that."
    )
    return {"hosts": orders}


def show_stacks(run: Run, name: str | None) -> Outcome:
    jobs = _running(run, name)
    nodes = {host: each for job in jobs for host, each in status.activities(run.available, job).items()}
    if silent := [host for job in jobs for host in job["nodes"] if host not in nodes]:
        run.console.warn([f"{listed(silent)}: gave no stacks. It is down, or runs another release."])
    document = Stacks(groups=stacks.grouped(nodes), jobs=list(map(describe_job, jobs)))
    run.console.say(overview.plain(overview.stacks(document)))
    return {"publish": {"wiretrain_stacks": document}}


def _running(run: Run, name: str | None) -> list[JobRecord]:
    if not (jobs := ownership.meant(tenants.running(run.available), run.available, run.folder, name)):
        raise ownership.nothing_runs(run.available, name)
    return jobs
