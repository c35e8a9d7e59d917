"""Which hosts a job gets. The controller and the queue's scheduler decide by the same rule. Pure."""

from collections.abc import Collection
from typing import Optional, TypedDict

SEEDS = 16  # A group is grown from each of so many hosts, which bounds the work in a large fleet.


class ResourceRequest(TypedDict):
    hosts: list[str]  # That the job may get, in the fleet's order.
    count: Optional[int]  # None: all of them.
    kinds: dict[str, str]  # Equal for hosts with equal GPUs.
    costs: dict[str, dict[str, float]]  # Of the links that are known. Less is better.
    unknown_cost: float
    favoured: list[str]  # Those that hold its checkpoint.


def allocate(resources: ResourceRequest, free: Collection[str]) -> Optional[list[str]]:
    """Hosts with equal GPUs if enough are free, and of those the ones whose worst link is best."""
    hosts, count = (
        [host for host in resources["hosts"] if host in free],
        resources["count"] or len(resources["hosts"]),
    )
    if len(hosts) <= count:
        return hosts if len(hosts) == count else None
    alike: dict[str, list[str]] = {}
    for host in hosts:
        alike.setdefault(resources["kinds"][host], []).append(host)
    pools = [pool for pool in alike.values() if len(pool) >= count] or [hosts]
    groups = (
        _grow(resources, seed, pool, count) for pool in pools for seed in pool[:: -(-len(pool) // SEEDS)]
    )
    favoured = set(resources["favoured"])
    _, best = min(groups, key=lambda group: (group[0], -len(group[1] & favoured)))
    return [host for host in hosts if host in best]


def _grow(resources: ResourceRequest, seed: str, pool: list[str], count: int) -> tuple[float, set[str]]:
    """Keep adding the host whose worst link into the group is best. Return that of the whole group too."""
    group, worst, last, favoured = {seed}, 0.0, seed, set(resources["favoured"])
    others = {host: 0.0 for host in pool if host != seed}
    while len(group) < count:
        costs, unknown = resources["costs"].get(last, {}), resources["unknown_cost"]
        others = {host: max(cost, costs.get(host, unknown)) for host, cost in others.items()}
        _, _, _, last = min((cost, h not in favoured, at, h) for at, (h, cost) in enumerate(others.items()))
        worst = max(worst, others.pop(last))
        group.add(last)
    return worst, group
