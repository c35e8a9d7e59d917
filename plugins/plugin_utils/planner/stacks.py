"""What the workers are doing now, with equal stacks grouped."""

from __future__ import annotations

from collections.abc import Mapping

from ...module_utils.contract.activity import Activity
from ...module_utils.contract.published import StackGroup, WorkerName


def grouped(nodes: Mapping[str, Activity]) -> list[StackGroup]:
    """The smallest group comes first, as it is usually the one that the others wait for."""
    groups: dict[tuple[str, ...], list[WorkerName]] = {}
    for host, node in nodes.items():
        for work in node["workers"]:
            groups.setdefault(tuple(work["stack"]), []).append(WorkerName(host=host, rank=work["rank"]))
    ordered = sorted(groups.items(), key=lambda group: len(group[1]))
    return [StackGroup(workers=workers, stack=list(stack)) for stack, workers in ordered]
