"""The steps that free room: a cleaning, and a teardown."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypedDict

from ...module_utils.contract.errors import listed
from ...module_utils.contract.jobs import describe_job, is_active
from ..planner import cleaning, history, members, wording
from ..planner.cleaning import Fate
from ..planner.problems import Problems
from ..report.overview import Table, size
from ..transfer import results
from .context import Outcome, Run


class Removal(TypedDict):
    data_dir: str
    runs: dict[str, str]  # Each with its last launch on this host.
    datasets: list[str]


class CleanOrders(Outcome):
    removals: dict[str, Removal]


class Place(TypedDict):
    """Where a host's data is, and whose, for a host that has lost its record."""

    data_dir: str | None
    hostname: str


class TeardownOrders(Outcome):
    question: str
    confirmed: bool
    state: str
    places: dict[str, Place]


def plan(run: Run, name: str | None, launch: str | None, dataset: str | None) -> CleanOrders:
    surveys, used = run.available, cleaning.usages(run.available)
    if dataset:
        cleaning.check_dataset(surveys, dataset)
    fates = cleaning.fates(surveys, run.folder, _here(run), name=name, launch=launch)
    if dataset and not (name or launch):
        fates = [fate._replace(stays_because="it is not named") for fate in fates]
    going = [fate for fate in fates if not fate.stays_because]
    removals, freed = {}, sum(fate.bytes for fate in going)
    for host, usage in used.items():
        runs = {f.run.id: f.run.held[host]["job"]["launch"] for f in going if host in f.run.held}
        datasets = [dataset] if dataset in usage["datasets"] else []
        freed += usage["spare_dataset_bytes"] + sum(usage["datasets"][each] for each in datasets)
        if runs or datasets or usage["spare_dataset_bytes"]:
            removals[host] = Removal(data_dir=run.data_dir(host), runs=runs, datasets=datasets)
    tables = _hosts(run), _runs(fates, run.folder), _datasets(run, dataset)
    run.console.say("\n\n".join(str(table) for table in tables if table.rows))
    run.console.warn(_losses(going))
    outcome = (
        f"{'Would free' if run.check_mode else 'Freeing'} {size(freed)}." if removals else "Nothing goes."
    )
    if left := [
        file
        for fate in fates
        if fate.stays_because and run.folder in fate.run.folders
        for file in fate.unfetched
    ]:
        more = " with `-e job_fetch=output/,src/`" * any(file.startswith("src/") for file in left)
        outcome += (
            f" To bring this folder's results home, run {wording.verb('fetch')}{more}. "
            f"To give up those of a run, {wording.give('wiretrain_launch=N')}."
        )
    run.console.say(outcome)
    return {"removals": removals}


def teardown(run: Run) -> TeardownOrders:
    problems, settings = Problems(), run.fleet.settings
    for name, survey in run.available.items():
        if (job := survey["job"]) and is_active(job) and not run.fleet.hosts[name].settings.node_recreate:
            problems.add(name, f"runs the job '{job['name']}'. Stop it first, or set node_recreate=true.")
        elif survey["queue"] and not run.fleet.hosts[name].settings.node_recreate:
            queued = survey["queue"][0]["name"]
            problems.add(name, f"holds the queued job '{queued}'. Stop it first, or set node_recreate=true.")
    problems.raise_any()
    output = "DELETE their datasets, job output and logs" if settings.mesh_purge else "keep their job output"
    question = f"Remove the containers and keys of {listed(run.available)}, and {output}?"
    losses = _losses(cleaning.fates(run.available, run.folder, _here(run))) if settings.mesh_purge else []
    if losses and (settings.mesh_teardown or run.check_mode):  # No question is asked.
        run.console.say("\n".join(losses))
    question = "\n".join([*losses, question])
    return {
        "publish": {"wiretrain_teardown": {"question": question, "confirmed": settings.mesh_teardown}},
        "question": question,
        "confirmed": settings.mesh_teardown or run.check_mode,
        "state": "purged" if settings.mesh_purge else "absent",
        "places": {name: _place(run, name) for name in run.available},
    }


def _place(run: Run, name: str) -> Place:
    settings, own = run.fleet.hosts[name].settings, run.available[name]["membership"]
    member = own["table"]["members"].get(own["host"]) if own else None
    hostname = member["hostname"] if member else members.hostname(settings.mesh_name, name)
    return Place(data_dir=settings.node_data_dir, hostname=hostname)


def _here(run: Run) -> set[str]:
    return results.runs_in(run.fleet.settings.job_results_dir)


def _losses(fates: Iterable[Fate]) -> list[str]:
    return [
        f"Never fetched, and lost with {describe_job(fate.run.job)}: {listed(fate.unfetched)}"
        for fate in fates
        if fate.unfetched
    ]


def _hosts(run: Run) -> Table:
    rows = []
    for host, usage in cleaning.usages(run.available).items():
        runs = sum(each["bytes"] for each in usage["runs"].values())
        datasets = sum(usage["datasets"].values()) + usage["spare_dataset_bytes"]
        free = run.available[host]["data_dir"]["free_bytes"]
        rows.append([host, *map(size, (runs, datasets, usage["home"], usage["code"], free))])
    return Table(("Host", "Runs", "Datasets", "/job/home", "Code", "Free"), rows)


def _runs(fates: Iterable[Fate], folder: str) -> Table:
    rows = []
    for fate in fates:
        job, fortune = fate.run.job, f"stays, as {fate.stays_because}" if fate.stays_because else "goes"
        rows.append(
            [job["launch"], job["name"], history.owner(job, folder), job["state"], size(fate.bytes), fortune]
        )
    return Table(("Launch", "Name", "By", "State", "Size", ""), rows)


def _datasets(run: Run, going: str | None) -> Table:
    used = cleaning.usages(run.available).values()
    rows = []
    for name in sorted({name for usage in used for name in usage["datasets"]}):
        sizes = [usage["datasets"][name] for usage in used if name in usage["datasets"]]
        rows.append([name, len(sizes), size(sum(sizes)), "goes" if name == going else "stays"])
    return Table(("Dataset", "Hosts", "Size", ""), rows)
