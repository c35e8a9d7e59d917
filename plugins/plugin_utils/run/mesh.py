"""The member table, and the test of its links."""

from __future__ import annotations

from collections import Counter
from itertools import islice

from ...module_utils.contract.errors import LISTED_NAMES, listed
from ...module_utils.contract.mesh import Table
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
    tables: dict[str, Table] = {
        name: s["membership"]["table"] for name, s in run.surveys.items() if s["membership"]
    }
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
    if run.record.table.exists():  # The survey's own test came before the provisioning.
        return {"probes": due}
    return {
        "probes": {
            name: peers for name, peers in due.items() if not links.has_passed(run.surveys[name], peers)
        }
    }


def verify(run: Run) -> Outcome:
    problems, warnings = Problems(), Problems()
    links.warn_of_ipv6(run.fleet, run.available, warnings)
    for name, outcome in run.record.nodes.read(run.fleet.hosts).items():
        for notice in outcome["notices"]:
            warnings.add(name, notice)
    run.console.warn(warnings.lines() + links.other_releases(run.available, supervisor_version()).lines())
    links.check(run.fleet, run.available, problems)
    images.check_built_for(run.fleet, run.available, problems)
    pattern = run.fleet.settings.job_hosts
    if problems.lines() and isinstance(pattern, str) and run.record.start.read()["source"]:
        everywhere, problems = problems, Problems()  # Only those among the job's own hosts stop it.
        own = links.among(run.available, run.matching(pattern))
        links.check(run.fleet, own, problems)
        images.check_built_for(run.fleet, own, problems)
        problems.raise_any()
        run.console.warn(everywhere.lines())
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
    limited = [
        name
        for name, s in run.available.items()
        if s["node"] and s["node"]["gpus"] and not s["node"]["memlock"]
    ]
    if limited:
        run.console.warn(
            [f"{listed(limited)}: the host does not allow unlimited memlock, which NCCL may need."]
        )
    return {}


def _report_pending(run: Run, planned: Table, tables: dict[str, Table]) -> None:
    hosts = Problems()
    for name in run.fleet.hosts:
        if name not in run.in_play and tables.get(name) != planned:
            hosts.add(name, f"pending ({run.absence(name)}). Its address is kept; provision it later.")
    # A host that did not answer is taken to have what the others had before this run.
    before = [s["membership"]["table"] for s in run.surveys.values() if s["membership"]]
    presumed = {name: before[0] for name in run.fleet.hosts if before and name not in run.surveys}
    waiting = list(islice(links.pending(list(run.fleet.hosts), presumed | tables), LISTED_NAMES + 1))
    more = " and more" if len(waiting) > LISTED_NAMES else ""
    run.console.warn(
        hosts.lines() + ([f"Pending links: {', '.join(waiting[:LISTED_NAMES])}{more}."] if waiting else [])
    )
