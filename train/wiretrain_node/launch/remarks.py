"""What the summary says of an attempt that has succeeded without doing all that the user may think. Pure."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world

ALONE = "The job joined no torch process group with other hosts, so each host may have worked alone."
UNCOMPRESSED = (
    "job_compression did nothing. It needs a model that trains under DistributedDataParallel and has no "
    "hook of its own, so it does not apply to FSDP, DeepSpeed or the DiLoCo helper."
)


def after_success(seen: Collection[str], nodes: world.Nodes, env: Mapping[str, str]) -> dict[str, str]:
    """By topic. `seen` holds the kinds of event that the job's processes have told of."""
    remarks = {}
    if "joined" not in seen and len(world.trainers(nodes)) > 1 and not world.is_separate(env):
        remarks["alone"] = ALONE
    if "compressed" not in seen and "WIRETRAIN_COMPRESSION" in env:
        remarks["compression"] = UNCOMPRESSED
    return remarks
