"""The member table, and the test of its links."""

from __future__ import annotations

from collections import Counter
from itertools import islice

from ...module_utils.contract.errors import LISTED_NAMES, listed
from ...module_utils.contract.mesh import Table
from ...module_utils.contract.survey import Survey
from ..planner import images, links, members
from ..planner.problems import Problems, grouped
from ..transfer.collection import supervisor_version
from .context import Outcome, Run


class TableOrders(Outcome):
    table: Table
    writes: dict[str, int | None]  # The hosts that need the table, and the revision that each has.


class ProbeOrders(Outcome):
    probes: dict[str, dict[str, str]]


def table(run: Run, *, keys_only: bool) -> TableOrders:
    problems = Problems()
    planned = members.plan_table(
        run.fleet, run.surveys, changing=() if keys_only else run.in_play, problems=problems
    )
    problems.raise_any()
    run.record.table.write(planned)
    writes = {}
    for name, survey in run.available.items():
        stored = survey["membership"]
        if stored != {"host": name, "table": planned} or not survey["config_is_intact"]:
            writes[name] = stored["table"]["revision"] if stored else None
    return {"table": planned, "writes": writes}


def probes(run: Run) -> ProbeOrders:
    tables = members.tables_of(run.surveys)
    if run.record.table.exists():
        planned = run.record.table.read()
        tables |= dict.fromkeys(run.in_play, planned)
        _report_pending(run, planned, tables)
    up = [
        name
        for name, s in run.surveys.items()
        if name in run.in_play or (name in run.outside_limit and s["supervisor"])
    ]
    due = links.probes(run.fleet, tables, up=up, probers=run.in_play)
    # The survey's own test of the links counts only if nothing was provisioned after it.
    if not run.record.table.exists():
        due = {name: peers for name, peers in due.items() if not links.has_passed(run.surveys[name], peers)}
    return {"probes": due}


def verify(run: Run) -> Outcome:
    warnings = Problems()
    links.warn_of_ipv6(run.fleet, run.available, warnings)
    for name, outcome in run.record.nodes.read(run.fleet.hosts).items():
        for notice in outcome["notices"]:
            warnings.add(name, notice)
    for name, survey in run.available.items():
        if (node := survey["node"]) and node["gpus"] and not node["memlock"]:
            warnings.add(name, "the host does not allow unlimited memlock, which NCCL may need.")
    run.console.warn(warnings.lines() + links.other_releases(run.available, supervisor_version()).lines())
    problems, pattern = _faults(run, run.available), run.fleet.settings.job_hosts
    if isinstance(pattern, str) and run.record.start.read()["source"]:
        # Only a fault among the job's own hosts stops the job.
        _faults(run, links.among(run.available, run.matching(pattern))).raise_any()
        run.console.warn(problems.lines())
    else:
        problems.raise_any()
    statuses = {name: status for name, survey in run.available.items() if (status := survey["supervisor"])}
    paths = Counter(s["tunnel"]["peers"][peer]["path"] for s in statuses.values() for peer in s["links"])
    tested = f"{paths.total()} link(s) carry bulk TCP"
    tested += f" ({', '.join(f'{count} {path}' for path, count in paths.most_common())})" if paths else ""
    kinds = grouped({name: status["tunnel"]["implementation"] for name, status in statuses.items()})
    using = "; ".join(
        f"{kind.replace('kernel', 'kernel WireGuard')} on {listed(hosts)}" for kind, hosts in kinds.items()
    )
    run.console.say(f"Mesh {run.fleet.settings.mesh_name}: {len(statuses)} node(s) up, {tested}; {using}.")
    return {}


def _faults(run: Run, surveys: dict[str, Survey]) -> Problems:
    problems = Problems()
    links.check(run.fleet, surveys, problems)
    images.check_built_for(run.fleet, surveys, problems)
    return problems


def _report_pending(run: Run, planned: Table, tables: dict[str, Table]) -> None:
    hosts = Problems()
    for name in run.fleet.hosts:
        if name not in run.in_play and tables.get(name) != planned:
            hosts.add(name, f"pending ({run.absence(name)}). Its address is kept; provision it later.")
    # A host that did not answer is taken to have what the others had before this run.
    before = list(members.tables_of(run.surveys).values())
    presumed = {name: before[0] for name in run.fleet.hosts if before and name not in run.surveys}
    waiting = list(islice(links.pending(list(run.fleet.hosts), presumed | tables), LISTED_NAMES + 1))
    more = " and more" if len(waiting) > LISTED_NAMES else ""
    run.console.warn(
        hosts.lines() + ([f"Pending links: {', '.join(waiting[:LISTED_NAMES])}{more}."] if waiting else [])
    )
