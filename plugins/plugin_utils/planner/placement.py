"""The part of the fleet that job_hosts gives a job."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from ...module_utils.contract.allocation import ResourceRequest, allocate
from ...module_utils.contract.errors import LISTED_NAMES, WiretrainError, listed
from ...module_utils.contract.jobs import JobRecord
from ...module_utils.contract.survey import Survey
from . import history, tenants, wording
from .fleet import Fleet, Host
from .nodes import chosen_gpus

RELAY_COST = 100  # Worse than any direct link, whose cost is the logarithm of its round trip.


def matching(fleet: Fleet, matched: Collection[str]) -> Fleet:
    """The coordinator takes part only if the pattern names it."""
    part, settings = part_of(fleet, matched), fleet.settings
    if not (count := len(part.trainers)):
        raise WiretrainError(f"job_hosts is {settings.job_hosts!r}, which matches no trainer.")
    if (settings.job_min_nodes or 0) > count:
        raise WiretrainError(
            f"job_min_nodes is {settings.job_min_nodes}, and job_hosts matches only {count}."
        )
    return part


def part_of(fleet: Fleet, hosts: Collection[str]) -> Fleet:
    wanted = set(hosts)
    return Fleet({name: host for name, host in fleet.hosts.items() if name in wanted})


def led(fleet: Fleet, surveys: Mapping[str, Survey]) -> Fleet:
    """If its leader is away, and the job's nodes have chosen another, a run goes by that one."""
    jobs = {name: survey["job"] for name, survey in surveys.items()}
    job = tenants.best_record({n: j for n, j in jobs.items() if j and j["name"] == fleet.settings.job_name})
    if job and "office" in job and job["leader"] in fleet.hosts and fleet.leader.name not in surveys:
        return Fleet(fleet.hosts, successor=job["leader"])
    return fleet


def by_number(fleet: Fleet, surveys: Mapping[str, Survey], count: int, current: JobRecord | None) -> Fleet:
    """For a queued job, all the trainers that it may get. Otherwise those that it gets.

    `current` is the running launch that it attaches to or replaces.
    """
    settings = fleet.settings
    up = part_of(
        fleet, [h.name for h in fleet.trainers if h.name in surveys and surveys[h.name]["supervisor"]]
    )
    if len(up.hosts) < count:
        down = listed(host.name for host in fleet.trainers if host.name not in up.hosts)
        raise WiretrainError(
            f"job_hosts is {count}, and {down} is not up. Run {wording.verb('provision')}, or ask for fewer."
        )
    if settings.job_queue:
        return up
    holders = tenants.holders(surveys).items()
    own = [
        name for name, job in holders if current and job["launch"] == current["launch"] and name in up.hosts
    ]
    if len(own) == count:
        return part_of(fleet, own)
    taken = tenants.obstacles(surveys, current)
    free = up.hosts.keys() - taken.keys()
    kept = own if len(own) < count else []  # An elastic job that has lost hosts gets only as many new ones.
    if (hosts := allocate(resources(up, surveys) | {"count": count - len(kept)}, free - set(kept))) is None:
        raise WiretrainError(
            f"job_hosts is {count}, and only {len(free)} trainer(s) are free: "
            f"{tenants.describe_obstacles(taken, up.hosts)}. "
            f"To wait for them, {wording.give('job_queue=true')}."
        )
    return part_of(fleet, [*kept, *hosts])


def resources(fleet: Fleet, surveys: Mapping[str, Survey]) -> ResourceRequest:
    hosts = [name for name in fleet.hosts if name in surveys]
    count = fleet.settings.job_hosts if isinstance(fleet.settings.job_hosts, int) else None
    costs = _costs({name: surveys[name] for name in hosts}) if count else {}
    direct = (cost for each in costs.values() for cost in each.values() if cost < RELAY_COST)
    saved = [run for run in history.runs(surveys, fleet.settings.job_name) if run.has_checkpoint]
    return ResourceRequest(
        hosts=hosts,
        count=count,
        kinds={name: kind(fleet.hosts[name], surveys[name]) for name in hosts},
        costs=costs,
        unknown_cost=max(direct, default=0),
        favoured=[name for name in hosts if saved and name in saved[-1].held],
    )


def warnings(part: Fleet, surveys: Mapping[str, Survey]) -> list[str]:
    kinds = {kind(part.hosts[name], surveys[name]) for name in part.hosts if name in surveys}
    is_chosen = isinstance(part.settings.job_hosts, int) and not part.settings.job_queue
    mixed = f"Too few free trainers have equal GPUs, so the job gets unequal ones: {listed(part.hosts)}."
    return [mixed] * (is_chosen and len(kinds) > 1)


def going_on_without(fleet: Fleet, hosts: Collection[str], lost: Collection[str]) -> str:
    """The remedy for a job on `hosts`, as a sentence. Empty if no trainer remains."""
    left = [name for name in hosts if name not in lost and name in fleet.hosts]
    if not (trainers := sum(fleet.hosts[name].trains for name in left)):
        return ""
    is_long = len(left) > LISTED_NAMES and len(hosts) == len(fleet.hosts)
    pattern = ",".join(["all", *(f"!{name}" for name in lost)] if is_long else left)
    fewer = [f"job_min_nodes={trainers}"] if (fleet.settings.job_min_nodes or 0) > trainers else []
    return f"To go on without {listed(lost)}, {wording.same_command_with(pattern, *fewer)}."


def kind(host: Host, survey: Survey) -> str:
    return ", ".join(sorted(gpu["name"] for gpu in chosen_gpus(host, survey)))


def _costs(surveys: Mapping[str, Survey]) -> dict[str, dict[str, float]]:
    """A link costs the logarithm of its round trip, so that jitter does not change which hosts are chosen."""
    costs: dict[str, dict[str, float]] = {name: {} for name in surveys}
    for name, survey in surveys.items():
        if status := survey["supervisor"]:
            trips = {
                peer: link["rtt_ms"] for peer, link in status.get("links", {}).items() if "rtt_ms" in link
            }
            known = {peer: round(math.log2(max(1, trip / 2))) for peer, trip in trips.items()}
            known |= {peer: RELAY_COST for peer, way in status["tunnel"]["peers"].items() if way["relay"]}
            for peer in known.keys() & surveys.keys():
                costs[name][peer] = costs[peer][name] = max(known[peer], costs[name].get(peer, 0))
    return costs
