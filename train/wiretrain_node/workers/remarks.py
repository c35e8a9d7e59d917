"""What a node makes of its workers' evidence, such as that they did not do all that the user may think."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world

from .journal import Journal

APART = (
    "the script has formed a process group within this host, and none with the job's other hosts, so each "
    "would train alone. Leave the address, the rank and the world size to torchrun, or give the script's "
    "own launcher $NNODES, $NODE_RANK and $MASTER_ADDR. If each host is meant to work alone, set "
    "WIRETRAIN_SEPARATE_WORLDS=1 in job_env."
)
ALONE = "The job joined no torch process group with other hosts, so each host may have worked alone."
LACKS_DATASETS = (
    "/job/data has no {}, as the host lacks this launch's version, or a job has edited it. Push it again."
)
UNCOMPRESSED = (
    "job_compression did nothing. It needs a model that trains across hosts under DistributedDataParallel "
    "and has no hook of its own, or for diloco one under FSDP2. It does not apply to DeepSpeed or the "
    "DiLoCo helper."
)
UNMET = (
    "the script has ended before the hosts had exchanged the whole model once, so each has a model of its "
    "own. Train for longer, lower job_diloco_every, or choose another job_compression."
)


class Notes:
    def __init__(self, journal: Journal) -> None:
        self.current: list[str] | None = None
        self.warning: str | None = None
        self._journal = journal
        self._said: dict[str, str | None] = {}
        self._masked: dict[str, str | None] = {}

    def remark(self, topic: str, remark: str | None, *, is_logged: bool = False) -> None:
        """It goes into the log, and into the record in place of its topic's last. None takes that back."""
        if remark != self._said.get(topic):
            self._said[topic] = remark
            self._masked[topic] = remark and self._journal.mask(remark)
            self._journal.write("wiretrain", [remark] if remark and not is_logged else [])
            self.current = list(filter(None, self._masked.values()))

    def warn(self, warning: str) -> None:
        """The summary shows the latest, and the log has them all."""
        (line,) = self._journal.write("wiretrain", [f"Warning: {warning}"])
        self.warning = line.removeprefix("Warning: ")


class Judgement(NamedTuple):
    remarks: dict[str, str | None]  # By topic. None takes one back.
    refusal: str | None


def judge(seen: Collection[str], nodes: world.Nodes, env: Mapping[str, str], *, has_ended: bool) -> Judgement:
    """`seen` holds the kinds of event that its processes have told of. They count from the first step."""
    if not has_ended and "stepped" not in seen:
        return Judgement({}, None)
    is_alone = "joined" not in seen and len(world.trainers(nodes)) > 1 and not world.is_separate(env)
    if has_ended and {"stepped", "compressing"} <= set(seen) and "compressed" not in seen:
        return Judgement({}, UNMET)
    is_compressed = "compressed" in seen or ("compressing" in seen and not has_ended)
    remarks = {
        "alone": ALONE if is_alone and has_ended and "apart" not in seen else None,
        "compression": UNCOMPRESSED if "WIRETRAIN_COMPRESSION" in env and not is_compressed else None,
    }
    return Judgement(remarks, APART if is_alone and "apart" in seen else None)
