"""The status as Prometheus metrics."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import JobState
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.published import (
    FleetStatus,
    NodeStatus,
)

JOB_STATES = get_args(JobState)
HOST, LINK, GPU, WORKER = ("host",), ("host", "peer"), ("host", "gpu"), ("name", "host", "rank")
# Each metric's labels after `mesh`, and its help. A name that ends in _total is a counter's.
FAMILIES = {
    "host_reachable": (HOST, "Whether the host answers over SSH."),
    "node_up": (HOST, "Whether the node's supervisor answers."),
    "node_gpus": (HOST, "The GPUs chosen for the node."),
    "handshake_age_seconds": (LINK, "Time since the last handshake."),
    "received_bytes_total": (LINK, "Bytes from the peer."),
    "sent_bytes_total": (LINK, "Bytes to the peer."),
    "job_state": (("name", "state"), "1 for the state of the latest job, and of each running one."),
    "job_stalled": (("name",), "Whether the job makes no progress."),
    "job_left_out_hosts": (("name",), "Hosts that it has left out after repeated failures."),
    "job_time_share": (("name", "spent"), "The share of its time: computing, link or peer."),
    "job_straggler": (("name", "host"), "1 for a host that holds the others back."),
    "island_work_share": (("name", "host"), "Its share of the work in the shared weights."),
    "island_last_round": (("name", "host"), "The last round to which it has contributed."),
    "queued_jobs": ((), "Jobs in the queue."),
    "worker_steps_total": (WORKER, "Optimizer steps in this attempt."),
    "worker_collectives_total": (WORKER, "Collectives in the default group in this attempt."),
    "worker_steps_per_second": (WORKER, "Over the last minute."),
    "worker_still_seconds": (WORKER, "Time since its last step or collective."),
    "gpu_use_ratio": (GPU, "The share of the time in which a kernel ran."),
    "gpu_memory_used_bytes": (GPU, "By all processes."),
    "gpu_memory_bytes": (GPU, "In all."),
    "gpu_temperature_celsius": (GPU, "Of its core."),
    "gpu_throttled": (GPU, "Whether power or heat holds its clocks down."),
    "gpu_errors_total": (GPU, "Uncorrected memory errors since the driver was loaded."),
}

Sample = tuple[str, tuple[object, ...], float | None]


def text(status: FleetStatus) -> str:
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    return generate_latest(registry).decode()


class _StatusCollector(Collector):
    def __init__(self, status: FleetStatus) -> None:
        self._status = status

    def collect(self) -> list[Metric]:
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
                f"wiretrain_{name}", description, labels=["mesh", *labels]
            )
            for name, (labels, description) in FAMILIES.items()
        }
        of_nodes = (sample for node in self._status["nodes"] for sample in _of_node(node))
        for name, labels, value in (*of_nodes, *_of_jobs(self._status)):
            if value is not None:
                families[name].add_metric([self._status["mesh"], *map(str, labels)], value)
        return list(families.values())


def _of_node(node: NodeStatus) -> Iterator[Sample]:
    host = node["host"]
    yield "host_reachable", (host,), node["reachable"]
    yield "node_up", (host,), node["running"]
    yield "node_gpus", (host,), len(node["gpus"])
    for name, peer in node["peers"].items():
        age = peer["handshake_age_s"]
        yield "handshake_age_seconds", (host, name), math.inf if age is None else age
        yield "received_bytes_total", (host, name), peer["received_bytes"]
        yield "sent_bytes_total", (host, name), peer["sent_bytes"]
    for work in node["workers"]:
        worker = node["job"], host, work["rank"]
        yield "worker_steps_total", worker, work["steps"]
        yield "worker_collectives_total", worker, work["collectives"]
        yield "worker_steps_per_second", worker, work["steps_per_second"]
        yield "worker_still_seconds", worker, work["still_seconds"]
    for gpu in node["gpu_health"]:
        place = host, gpu["index"]
        yield "gpu_use_ratio", place, gpu["use_percent"] and gpu["use_percent"] / 100
        yield "gpu_memory_used_bytes", place, gpu["memory_used_bytes"]
        yield "gpu_memory_bytes", place, gpu["memory_bytes"]
        yield "gpu_temperature_celsius", place, gpu["celsius"]
        yield "gpu_throttled", place, bool(gpu["throttled"])
        yield "gpu_errors_total", place, gpu["errors"]


def _of_jobs(status: FleetStatus) -> Iterator[Sample]:
    states = {job["name"] or "": job["state"] for job in filter(None, [status["job"], *status["jobs"]])}
    yield from (
        ("job_state", (name, each), state == each) for name, state in states.items() for each in JOB_STATES
    )
    for name, job in {job["name"]: job for job in status["jobs"]}.items():
        yield "job_stalled", (name,), "stall" in job
        yield "job_left_out_hosts", (name,), len(job.get("left_out", {}))
        for host, island in job.get("islands", {}).items():
            yield "island_work_share", (name, host), island["share"]
            yield "island_last_round", (name, host), island["last_round"]
    for name, pace in {pace["name"]: pace for pace in status["paces"]}.items():
        yield "job_time_share", (name, "computing"), pace["computing"]
        yield "job_time_share", (name, "link"), pace["link"]
        yield "job_time_share", (name, "peer"), pace["peer"]
        yield "job_straggler", (name, pace["straggler"]), 1 if pace["straggler"] else None
    yield "queued_jobs", (), len(status["queue"])
