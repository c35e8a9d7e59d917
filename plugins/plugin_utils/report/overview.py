"""The plan, the status and the launches, which a playbook prints plainly and the command in colour."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from ...module_utils.contract.errors import listed
from ...module_utils.contract.jobs import JobRecord, describe_left_out, describe_restart, is_active
from ...module_utils.contract.published import FleetPlan, FleetStatus, History, NodeStatus, QueuedJob, Stacks
from ..planner import wording

STATE_COLOURS = {"running": "cyan", "succeeded": "green", "failed": "red", "unknown": "yellow"}
# WireGuard drops a session that it has not renewed for this long.
SESSION_SECONDS = 180
NO_JOB = "No job has run yet."


class Coloured(NamedTuple):
    text: str
    colour: str

    def __str__(self) -> str:
        return self.text


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]

    def __str__(self) -> str:
        rows = [list(map(cell, row)) for row in (self.headers, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


Block = Table | Coloured | str


def cell(value: object) -> str:
    return "-" if value is None else str(value)


def plain(blocks: Iterable[Block]) -> str:
    return "\n".join(map(str, blocks))


def plan(document: FleetPlan) -> Iterator[Block]:
    rows = [
        [node["host"], node["node_rank"], node["address"], node["endpoint"]] for node in document["nodes"]
    ]
    yield Table(("Host", "Rank", "Address", "Endpoint"), rows)


def history(document: History) -> Iterator[Block]:
    rows = []
    for each in document["jobs"]:
        started = datetime.fromtimestamp(each["started"]).strftime("%Y-%m-%d %H:%M")
        took = timedelta(seconds=round(each["ended"] - each["started"])) if each["ended"] else None
        state = Coloured(each["state"], STATE_COLOURS.get(each["state"], ""))
        owner = "this folder" if each["is_own"] else each["started_by"]
        rows.append(
            [
                each["launch"],
                each["name"],
                state,
                started,
                took,
                listed(each["hosts"]),
                owner,
                each["command"],
            ]
        )
    yield (
        Table(("Launch", "Name", "State", "Started", "Took", "Hosts", "By", "Command"), rows)
        if rows
        else NO_JOB
    )
    for each in document["jobs"]:
        yield from (Coloured(f"{each['launch']}: {remark}", "yellow") for remark in each["remarks"])


def stacks(document: Stacks) -> Iterator[Block]:
    yield from (f"The workers of {job}:" for job in document["jobs"])
    groups = []
    for group in document["groups"]:
        workers = listed(f"rank {each['rank']} on {each['host']}" for each in group["workers"])
        groups.append("\n  ".join([workers, *group["stack"]]))
    yield "\n\n".join(groups) or "No Python worker is running at the moment."


def status(document: FleetStatus) -> Iterator[Block]:
    nodes, latest = document["nodes"], document["job"]
    headers = ("Host", "Rank", "Address", "Node", "GPUs", "Handshakes", "Paths", "In / out")
    yield Table(headers, list(map(_node_row, nodes)))
    yield from (table for table in (_gpus(nodes), _workers(nodes)) if table.rows)
    if latest is None:
        yield NO_JOB
    elif latest["name"] is None:
        yield Coloured("The job's state is unknown, as no host answers.", "yellow")
    else:
        for each in document["jobs"] or [latest]:
            yield from job(each)
            yield from (Coloured(remark, "yellow") for remark in document["remarks"].get(each["launch"], []))
            yield from (pace["description"] for pace in document["paces"] if pace["name"] == each["name"])
    yield from map(queued, document["queue"])
    yield from (Coloured(f"{node['host']}: {text}", "red") for node in nodes for text in node["problems"])


def job(record: JobRecord) -> Iterator[Block]:
    state, commit, ended = record["state"], record["commit"], record["ended_at"]
    took = f" after {timedelta(seconds=round(ended - record['started_at']))}" if ended else ""
    yield Coloured(f"Job '{record['name']}': {state}{took} ({detail(record)})", STATE_COLOURS.get(state, ""))
    origin = f" at {commit[:12]}{'-dirty' * commit.endswith('-dirty')}" if commit else ""
    yield f"Launch {record['launch']} by {record['started_by']}{origin}"
    yield from map(describe_restart, record["restarts"])
    yield from (Coloured(line, "yellow") for line in describe_left_out(record))
    if record.get("left_out") and is_active(record):
        yield f"To take {listed(record['left_out'])} back, run {wording.verb('readmit')}."
    if "stall" in record:
        yield Coloured(record["stall"]["output"], "yellow")
    if record.get("islands"):
        yield _islands(record)


def detail(record: JobRecord) -> str:
    """The node's sentence about the launch, and the remedy for its reason code."""
    text = wording.with_remedy(record["detail"], (record["failure"] or record).get("reason"))
    if record["failure"] and (missed := record["failure"].get("missed")):
        return f"{text.rstrip('.')}. {missed} To work in that one, {wording.give('job_resume=always')}."
    return text


def queued(entry: QueuedJob) -> str:
    return f"Job '{entry['name']}': queued as {entry['launch']} by {entry['started_by']} ({entry['detail']})"


def _node_row(node: NodeStatus) -> list[object]:
    peers = node["peers"].values()
    ages = [peer["handshake_age_s"] for peer in peers if peer["handshake_age_s"] is not None]
    fresh = sum(age < SESSION_SECONDS for age in ages)
    traffic = sum(peer["received_bytes"] for peer in peers), sum(peer["sent_bytes"] for peer in peers)
    fault = "no tunnel" if node["running"] else "down" if node["reachable"] else "unreachable"
    return [
        node["host"],
        node["node_rank"],
        node["address"],
        Coloured(node["wireguard"], "green") if node["wireguard"] else Coloured(fault, "red"),
        ", ".join(f"{count} x {name}" for name, count in Counter(node["gpus"]).items()) or None,
        Coloured(f"{fresh}/{len(peers)}", "red" if fresh < len(peers) else "") if peers else None,
        ", ".join(f"{n} {path}" for path, n in Counter(peer["path"] for peer in peers).items()) or None,
        " / ".join(map(size, traffic)) if any(traffic) else None,
    ]


def size(count: int) -> str:
    units = ("kB", "MB", "GB", "TB")
    power = sum(count >= 1000**exponent for exponent in range(2, len(units) + 1))
    return f"{count / 1000 ** (power + 1):,.1f} {units[power]}"


def _gpus(nodes: list[NodeStatus]) -> Table:
    rows = []
    for node in nodes:
        for gpu in node["gpu_health"]:
            used, total = gpu["memory_used_bytes"], gpu["memory_bytes"]
            memory = f"{used / 2**30:.1f} of {total / 2**30:.0f} GiB" if used is not None and total else None
            sensors = gpu["use_percent"], memory, gpu["celsius"], ", ".join(gpu["throttled"]) or None
            rows.append([node["host"], gpu["index"], *sensors, gpu["errors"]])
    return Table(("Host", "GPU", "Use, %", "Memory", "°C", "Throttled", "Errors"), rows)


def _workers(nodes: list[NodeStatus]) -> Table:
    rows = []
    for node in nodes:
        for work in node["workers"]:
            speed = None if work["steps_per_second"] is None else f"{work['steps_per_second']:.3g}"
            counts = work["steps"], speed, work["collectives"], f"{work['still_seconds']:.0f} s ago"
            rows.append([node["host"], node["job"], work["rank"], *counts])
    return Table(("Host", "Job", "Rank", "Steps", "Steps/s", "Collectives", "Last moved"), rows)


def _islands(record: JobRecord) -> Table:
    rows = []
    for host, each in record["islands"].items():
        speed = each["steps_per_second"] and f"{each['steps_per_second']:.3g}"
        state = each["state"] + ", the result" * (host == record.get("result"))
        work = f"{each['share']:.0%}", each["last_round"], each["dropped"]
        rows.append([host, state, each["steps"], speed, *work])
    return Table(("Island", "State", "Steps", "Steps/s", "Share", "Last round", "Dropped"), rows)
