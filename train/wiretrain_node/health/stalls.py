"""Whether an attempt has stalled, and on whom it waits. Pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.activity import Activity, Work
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import Failure, Launch, blame

WARNING_SECONDS = 120
CHORE_SECONDS = 1800  # For a preparation or a copy, without job_stall_timeout.
# A worker that is here may be waiting for gradients or for its GPU, which its counters need not show.
MAY_WAIT = (" _engine_run_backward", " synchronize")


class Stall(NamedTuple):
    failure: Failure
    is_clear: bool  # Whether its host is the cause, or only the first of several that look alike.


def warning_seconds(launch: Launch) -> float:
    return min(WARNING_SECONDS, launch.get("stall_timeout", 2 * WARNING_SECONDS) / 2)


def chore_seconds(launch: Launch) -> int:
    return launch.get("stall_timeout", CHORE_SECONDS)


def in_training(nodes: Mapping[str, Activity], seconds: float) -> Stall | None:
    """No worker has made a step or a collective for so long, and nothing else has shown a sign of work."""
    workers = [(host, work) for host, node in nodes.items() for work in node["workers"]]

    def is_working(work: Work) -> bool:
        return work["still"] < seconds or (work["idle"] < seconds and work["where"] == "own")

    if any(node["idle"] < seconds for node in nodes.values()) or any(is_working(w) for _, w in workers):
        return None
    lasted = f"no progress for {seconds:.0f} s"
    places = Counter(tuple(work["stack"][-1:]) for _, work in workers)
    most: Counter[str] = Counter()
    for _, work in workers:
        most |= Counter(work["groups"])

    def blame_order(work: Work) -> tuple[bool, bool, int, bool, int]:
        """A silent rank comes first, then one in its own code, then that furthest behind in its groups."""
        place = tuple(work["stack"][-1:])
        may_wait = "".join(place).endswith(MAY_WAIT)
        lead = sum(count - most[group] for group, count in work["groups"].items())
        return not work["silent"], work["where"] != "own", lead, may_wait, places[place]

    workerless = [host for host, node in nodes.items() if not (node["workers"] or node["has_trained"])]
    if not workers or (workerless and all(work["where"] != "own" for _, work in workers)):
        hosts = workerless or list(nodes)
        message = f"{lasted}: no Python worker runs on {listed(hosts)}, and no process there is at work"
        return Stall(blame(hosts[0], "worker_failed", message), is_clear=len(hosts) == 1)
    host, work = min(workers, key=lambda each: blame_order(each[1]))
    alike = [(name, other) for name, other in workers if blame_order(other) == blame_order(work)]
    is_clear = {name for name, _ in alike} == {host}
    message = f"rank {work['rank']} has made {lasted}{_place_of(work)}"
    if len(alike) > 1:
        message += f". The same goes for rank {listed(str(other['rank']) for _, other in alike[1:])}"
    elif len(workers) > 1:
        message += ". The others wait for it"
    message += _unequal_steps([work for _, work in workers])
    stack = "".join(f"\n  {frame}" for frame in work["stack"])
    output = f"Stack of rank {work['rank']}, the innermost call last:{stack}"
    return Stall(blame(host, "worker_failed", message) | {"rank": work["rank"], "output": output}, is_clear)


def _place_of(work: Work) -> str:
    lines = dict.fromkeys(filter(None, [work["own_line"], *work["stack"][-1:]]))
    place = f" in {', inside '.join(lines)}" if lines else ""
    return f", and is stopped or stuck in C code; it was last seen{place}" if work["silent"] else place


def _unequal_steps(workers: list[Work]) -> str:
    """A silent worker's count may be out of date."""
    counts = sorted((work["steps"], work["rank"]) for work in workers if not work["silent"])
    if not counts or counts[0][0] == counts[-1][0]:
        return ""
    ends = " and ".join(f"{steps} on rank {rank}" for steps, rank in (counts[0], counts[-1]))
    return f". The ranks have taken unequal numbers of steps, between {ends}"


def in_copy(nodes: Mapping[str, Activity], copying: list[str], seconds: float) -> list[str]:
    """The hosts on which a copy of the checkpoint has been stuck for so long. The first coordinates it."""
    if any(nodes[host]["idle"] < seconds for host in copying):
        return []
    awaited = [host for node in nodes.values() for host in node["awaits"] if host in nodes]
    return awaited or copying[:1]
