"""The plan, the status and the launches as tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from rich import box, filesize
from rich.table import Column, Table
from rich.text import Text

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    JobRecord,
    describe_left_out,
    describe_restart,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.published import (
    FleetPlan,
    FleetStatus,
    History,
    UnknownJob,
)

STATE_STYLES = {"running": "cyan", "succeeded": "green", "failed": "red", "unknown": "yellow"}
# WireGuard drops a session that it has not renewed for this long.
SESSION_SECONDS = 180


def plan_table(plan: FleetPlan) -> Table:
    table = _table("Host", "Rank", "Address", "Endpoint")
    for node in plan["nodes"]:
        table.add_row(*_cells(node["host"], node["node_rank"], node["address"], node["endpoint"]))
    return table


def status(document: FleetStatus) -> Iterator[Table | Text]:
    yield status_table(document)
    if any(node["gpu_health"] for node in document["nodes"]):
        yield gpu_table(document)
    if any(node["workers"] for node in document["nodes"]):
        yield worker_table(document)
    paces = {pace["name"]: pace["description"] for pace in document["paces"]}
    jobs: Sequence[JobRecord | UnknownJob | None] = document["jobs"] or [document["job"]]
    for job in jobs:
        yield job_line(job)
        if job and job["name"] is not None and job.get("islands"):
            yield island_table(job)
        if job and job["name"] in paces:
            yield Text(paces[job["name"]])
    for each in document["queue"]:
        yield Text(
            f"Job '{each['name']}': queued as {each['launch']} by {each['started_by']} ({each['detail']})"
        )
    yield from problem_lines(document)


def gpu_table(status: FleetStatus) -> Table:
    table = _table("Host", "GPU", "Use, %", "Memory", "°C", "Throttled", "Errors")
    for node in status["nodes"]:
        for gpu in node["gpu_health"]:
            used, total = gpu["memory_used_bytes"], gpu["memory_bytes"]
            memory = f"{used / 2**30:.1f} of {total / 2**30:.0f} GiB" if used is not None and total else None
            sensors = gpu["use_percent"], memory, gpu["celsius"], ", ".join(gpu["throttled"]) or None
            table.add_row(*_cells(node["host"], gpu["index"], *sensors, gpu["errors"]))
    return table


def worker_table(status: FleetStatus) -> Table:
    table = _table("Host", "Job", "Rank", "Steps", "Steps/s", "Collectives", "Last moved")
    for node in status["nodes"]:
        for work in node["workers"]:
            speed = None if work["steps_per_second"] is None else f"{work['steps_per_second']:.3g}"
            counts = work["steps"], speed, work["collectives"], f"{work['still_seconds']:.0f} s ago"
            table.add_row(*_cells(node["host"], node["job"], work["rank"], *counts))
    return table


def island_table(job: JobRecord) -> Table:
    table = _table("Island", "State", "Steps", "Steps/s", "Share", "Last round", "Dropped")
    for host, each in job["islands"].items():
        speed = each["steps_per_second"] and f"{each['steps_per_second']:.3g}"
        state = each["state"] + ", the result" * (host == job.get("result"))
        work = f"{each['share']:.0%}", each["last_round"], each["dropped"]
        table.add_row(*_cells(host, state, each["steps"], speed, *work))
    return table


def status_table(status: FleetStatus) -> Table:
    table = _table("Host", "Rank", "Address", "Node", "GPUs", "Handshakes", "Paths", "In / out")
    for node in status["nodes"]:
        peers = node["peers"].values()
        ages = [peer["handshake_age_s"] for peer in peers if peer["handshake_age_s"] is not None]
        fresh = sum(age < SESSION_SECONDS for age in ages)
        traffic = sum(peer["received_bytes"] for peer in peers), sum(peer["sent_bytes"] for peer in peers)
        table.add_row(
            *_cells(node["host"], node["node_rank"], node["address"]),
            Text(node["wireguard"] or "no tunnel", "green" if node["wireguard"] else "red")
            if node["running"]
            else Text("down" if node["reachable"] else "unreachable", "red"),
            Text(", ".join(f"{count} x {name}" for name, count in Counter(node["gpus"]).items()) or "-"),
            Text(f"{fresh}/{len(peers)}" if peers else "-", "red" if fresh < len(peers) else ""),
            ", ".join(f"{n} {path}" for path, n in Counter(peer["path"] for peer in peers).items()) or "-",
            " / ".join(map(filesize.decimal, traffic)) if peers else "-",
        )
    return table


def jobs_table(history: History) -> Table:
    table = _table("Launch", "Name", "State", "Started", "Took", "Hosts")
    for job in history["jobs"]:
        started = datetime.fromtimestamp(job["started"]).strftime("%Y-%m-%d %H:%M")
        took = timedelta(seconds=round(job["ended"] - job["started"])) if job["ended"] else None
        state = Text(job["state"], STATE_STYLES.get(job["state"], ""))
        table.add_row(
            *_cells(job["launch"], job["name"]), state, *_cells(started, took, listed(job["hosts"]))
        )
    return table


def problem_lines(status: FleetStatus) -> list[Text]:
    return [Text(f"{node['host']}: {text}", "red") for node in status["nodes"] for text in node["problems"]]


def job_line(job: JobRecord | UnknownJob | None) -> Text:
    if job is None:
        return Text("No job has run yet.")
    state = (job["state"], STATE_STYLES.get(job["state"], ""))
    if job["name"] is None:
        return Text.assemble("The job's state is ", state, ", as no host answers.")
    origin = f" at {job['commit'][:12]}{'-dirty' * job['commit'].endswith('-dirty')}" if job["commit"] else ""
    return Text.assemble(
        f"Job '{job['name']}': ",
        state,
        f" ({job['detail']})\nLaunch {job['launch']} by {job['started_by']}{origin}",
        *(f"\n{describe_restart(restart)}" for restart in job["restarts"]),
        *((f"\n{line}", "yellow") for line in describe_left_out(job)),
        (f"\n{job['stall']['output']}" if "stall" in job else "", "yellow"),
    )


def _table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def _cells(*values: object) -> list[Text]:
    return [Text("-" if value is None else str(value)) for value in values]
