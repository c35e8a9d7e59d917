"""Finding a job that is already there, to look at it or to change it."""

from __future__ import annotations

from ...module_utils.contract.errors import WiretrainError, listed
from ...module_utils.contract.jobs import FINAL_STATES, JobRecord
from ..planner import history, stacks, status, tenants, wording
from ..report import overview
from .context import Outcome, Run
from .job import JobOrders, watching


class StopOrders(Outcome):
    launches: list[str]


class ReadmitOrders(Outcome):
    hosts: dict[str, list[str]]  # By the leader that is to take them back.


def locate(run: Run, wanted: str | None = None, *, alone: bool = False) -> JobOrders:
    """Find the launch that fetch and logs are about: by default the latest, of job_name if that is set."""
    if wanted:
        found = history.find(history.launches(run.available), wanted)
        return watching(run, found["name"], found["launch"], list(run.available))
    by_name, names = run.is_set("job_name"), [job["name"] for job in tenants.running(run.available)]
    if alone and not by_name:
        tenants.require_one(names)
    # After a teardown, only the records in the data folder are left.
    records = {
        name: (None if by_name else s["job"]) or s["last_of_name"] for name, s in run.available.items()
    }
    job = tenants.best_record(records)
    if job is None:
        named = f" named '{run.fleet.settings.job_name}'" if by_name else ""
        raise WiretrainError(f"No job{named} has run on {listed(run.available)}.")
    if len(names) > 1 and not by_name:
        run.console.warn(
            [f"This is the newest job, '{job['name']}'. For another, {wording.give('job_name=NAME')}."]
        )
    return watching(run, job["name"], job["launch"], list(run.available))


def dequeued(run: Run, launch: str) -> JobOrders:
    job = next((job for job in history.launches(run.available) if job["launch"] == launch), None)
    if job is None:
        raise WiretrainError(f"Launch {launch} has been taken out of the queue.")
    run.console.say(f"The job '{job['name']}' has begun on {listed(job['hosts'])}.")
    return {"action": "attach", "wait": True, **watching(run, job["name"], launch, job["hosts"])}


def stop(run: Run, name: str | None, launch: str | None) -> StopOrders:
    """A launch on a node that is down is stopped too, or the node would resume it when it is back."""
    records = (survey["job"] for survey in run.available.values())
    begun = {job["launch"]: job["name"] for job in records if job and job["state"] not in FINAL_STATES}
    queued = {each["launch"]: each["name"] for each in tenants.waiting(run.available)}
    running = {job["launch"]: job["name"] for job in tenants.running(run.available)}
    if name is None and launch is None:
        if run.is_set("job_name") and run.fleet.settings.job_name in (running | queued).values():
            return stop(run, run.fleet.settings.job_name, None)
        # Without a name, stop a job only if there is just one that could be meant.
        names = list((running or begun or queued).values())
        tenants.require_one(names)
        chosen = {each: its_name for each, its_name in (begun or queued).items() if its_name in names}
    else:
        chosen = {
            each: its_name
            for each, its_name in (begun | queued).items()
            if name in (None, its_name) and (launch is None or history.is_called(each, launch))
        }
        if not chosen and (others := running | queued):
            what = f"named '{name}'" if launch is None else f"with the launch {launch}"
            left = listed(f"'{other}'" for other in dict.fromkeys(others.values()))
            raise WiretrainError(f"No job {what} is running, and {left} was left alone.")
    for each in chosen.keys() & queued.keys():
        run.console.say(f"Taking '{queued[each]}', launch {each}, out of the queue.")
    if rest := queued.keys() - chosen.keys():
        run.console.say(f"{len(rest)} job(s) stay in the queue.")
    jobs = (job for job in tenants.running(run.available) if job["launch"] in chosen)
    if away := [host for job in jobs for host in job["hosts"] if host not in run.available]:
        run.console.warn([f"{listed(away)}: could not be told to stop, and does so once it hears of it."])
    schedulers = {each["scheduler"] for each in tenants.waiting(run.available) if each["launch"] in chosen}
    if away := sorted(schedulers - run.available.keys()):
        run.console.warn(
            [f"{listed(away)}: schedules that job, and does not answer. Stop it again when it is back."]
        )
    return {"launches": list(chosen)}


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
    document = stacks.grouped(nodes)
    run.console.say(overview.plain(overview.stacks(document)))
    return {"publish": {"wiretrain_stacks": document}}


def _running(run: Run, name: str | None) -> list[JobRecord]:
    if not (jobs := [job for job in tenants.running(run.available) if name in (None, job["name"])]):
        raise WiretrainError(f"No job named '{name}' is running." if name else "No job is running.")
    return jobs
