"""Which ranks of the torch world share a host, and the groups in which they meet."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import timedelta
from itertools import count
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore

from ..world import gather, worlds_device

_names = count()


class Hosts:
    """Every rank must make the same calls."""

    def __init__(self, near: Sequence[Tensor] = (), timeout: timedelta | None = None) -> None:
        """As torchrun has placed the ranks. Without a launcher, each rank is a host."""
        own = os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK") or dist.get_rank()
        found: dict[int, list[int]] = {}
        for rank, (host,) in enumerate(gather([int(own)], near)):
            found.setdefault(host, []).append(rank)
        self.ranks = list(found.values())
        self.own_ranks = next(ranks for ranks in self.ranks if dist.get_rank() in ranks)
        self.shares = [len(ranks) / dist.get_world_size() for ranks in self.ranks]
        self.lanes = max(map(len, self.ranks))  # A host with fewer workers gives some of them several.
        self.timeout = timeout or _scripts_timeout()
        self.own, _ = dist.new_subgroups_by_enumeration(self.ranks, self.timeout)  # type: ignore[no-untyped-call]

    def connect_lanes(self) -> dict[int, Any]:
        """For each of this worker's lanes, the group of those that serve it on each host."""
        served = ([ranks[lane % len(ranks)] for ranks in self.ranks] for lane in range(self.lanes))
        groups = [side_group(ranks, self.timeout) for ranks in served]
        return {lane: group for lane, group in enumerate(groups) if group}


def side_group(ranks: list[int], timeout: timedelta) -> Any:
    """A Gloo group that torch does not list. Every rank calls this, and one outside the group gets None.

    new_group would have those ranks wait in NCCL's split if the script has given torch a device_id. This
    group also outlasts destroy_process_group.
    """
    store = PrefixStore(f"diloco/{next(_names)}/{ranks[0]}", dist.distributed_c10d._get_default_store())
    if dist.get_rank() not in ranks:
        return None
    return dist.ProcessGroupGloo(store, ranks.index(dist.get_rank()), len(ranks), timeout)


def _scripts_timeout() -> timedelta:
    """torch gives a new group its own default, and has no public way to that of the default group."""
    world: Any = dist.group.WORLD
    return world._get_backend(worlds_device()).options._timeout  # type: ignore[no-any-return]
