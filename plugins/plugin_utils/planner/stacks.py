"""What the workers are doing now, with equal stacks grouped."""

from __future__ import annotations

from collections.abc import Mapping

from ...module_utils.contract.activity import Activity
from ...module_utils.contract.errors import listed
from ...module_utils.contract.published import Stacks, WorkerName


def grouped(nodes: Mapping[str, Activity]) -> Stacks:
    """The smallest group comes first, as it is usually the one that the others wait for."""
    groups: dict[tuple[str, ...], list[WorkerName]] = {}
    for host, node in nodes.items():
        for work in node["workers"]:
            groups.setdefault(tuple(work["stack"]), []).append(WorkerName(host=host, rank=work["rank"]))
    ordered = sorted(groups.items(), key=lambda group: len(group[1]))
    return {"groups": [{"workers": workers, "stack": list(stack)} for stack, workers in ordered]}


def text(stacks: Stacks) -> str:
    blocks = (
        "\n  ".join(
            [listed("rank {rank} on {host}".format(**each) for each in group["workers"]), *group["stack"]]
        )
        for group in stacks["groups"]
    )
    return "\n\n".join(blocks) or "No Python worker is running at the moment."
