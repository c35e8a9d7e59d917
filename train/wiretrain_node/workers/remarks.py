"""What the summary says of a launch on one node, such as that it did not do all that the user may think."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world

ALONE = "The job joined no torch process group with other hosts, so each host may have worked alone."
UNCOMPRESSED = (
    "job_compression did nothing. It needs a model that trains across hosts under DistributedDataParallel "
    "and has no hook of its own, so it does not apply to FSDP, DeepSpeed or the DiLoCo helper."
)


class Notes:
    def __init__(self, log: Callable[[list[str]], list[str]]) -> None:
        """`log` returns the lines with their secrets masked."""
        self.topics: dict[str, str] = {}  # So that each attempt's note replaces the last one's.
        self.warning: str | None = None
        self._log = log

    def warn(self, warning: str) -> None:
        """The summary shows the latest, and the log has them all."""
        (line,) = self._log([f"Warning: {warning}"])
        self.warning = line.removeprefix("Warning: ")


def after_success(seen: Collection[str], nodes: world.Nodes, env: Mapping[str, str]) -> dict[str, str]:
    """By topic. `seen` holds the kinds of event that the job's processes have told of."""
    remarks = {}
    if "joined" not in seen and len(world.trainers(nodes)) > 1 and not world.is_separate(env):
        remarks["alone"] = ALONE
    if "compressed" not in seen and "WIRETRAIN_COMPRESSION" in env:
        remarks["compression"] = UNCOMPRESSED
    return remarks
