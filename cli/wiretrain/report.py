"""The plan and the status as tables, and the status as Prometheus metrics."""

from __future__ import annotations

from collections import Counter
from datetime import datetime, timedelta

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from rich import box, filesize
from rich.table import Column, Table
from rich.text import Text

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import JobRecord, describe_restart
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.published import (
    FleetPlan,
    FleetStatus,
    History,
    UnknownJob,
)

from .remedies import translate

JOB_STATES = ("starting", "running", "restarting", "succeeded", "failed", "stopped", "unknown")
STATE_STYLES = {"running": "cyan", "succeeded": "green", "failed": "red", "unknown": "yellow"}
# WireGuard drops a session that it has not renewed for this long.
SESSION_SECONDS = 180


def plan_table(plan: FleetPlan) -> Table:
    table = _table("Host", "Rank", "Address", "Endpoint")
    for node in plan["nodes"]:
        table.add_row(*_cells(node["host"], node["node_rank"], node["address"], node["endpoint"]))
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


def problem_lines(status: FleetStatus, place: str) -> list[Text]:
    return [
        Text(f"{node['host']}: {translate(text, place)}", "red")
        for node in status["nodes"]
        for text in node["problems"]
    ]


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
    )


def metrics(status: FleetStatus) -> str:
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    return generate_latest(registry).decode()


class _StatusCollector(Collector):
    def __init__(self, status: FleetStatus) -> None:
        self._status = status

    def collect(self) -> list[Metric]:
        host, link = ["mesh", "host"], ["mesh", "host", "peer"]
        reachable = GaugeMetricFamily(
            "wiretrain_host_reachable", "Whether the host answers over SSH.", labels=host
        )
        up = GaugeMetricFamily("wiretrain_node_up", "Whether the node's supervisor answers.", labels=host)
        gpus = GaugeMetricFamily("wiretrain_node_gpus", "The GPUs chosen for the node.", labels=host)
        age = GaugeMetricFamily(
            "wiretrain_handshake_age_seconds", "Time since the last handshake.", labels=link
        )
        received = CounterMetricFamily("wiretrain_received_bytes", "Bytes from the peer.", labels=link)
        sent = CounterMetricFamily("wiretrain_sent_bytes", "Bytes to the peer.", labels=link)
        state = GaugeMetricFamily(
            "wiretrain_job_state", "1 for the latest job's state.", labels=["mesh", "name", "state"]
        )

        mesh, job = self._status["mesh"], self._status["job"]
        for node in self._status["nodes"]:
            labels = [mesh, node["host"]]
            reachable.add_metric(labels, node["reachable"])
            up.add_metric(labels, node["running"])
            gpus.add_metric(labels, len(node["gpus"]))
            for name, peer in node["peers"].items():
                seconds = peer["handshake_age_s"]
                age.add_metric([*labels, name], float("inf") if seconds is None else seconds)
                received.add_metric([*labels, name], peer["received_bytes"])
                sent.add_metric([*labels, name], peer["sent_bytes"])
        if job:
            for name in JOB_STATES:
                state.add_metric([mesh, job["name"] or "", name], job["state"] == name)
        return [reachable, up, gpus, age, received, sent, state]


def _table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def _cells(*values: object) -> list[Text]:
    return [Text("-" if value is None else str(value)) for value in values]
