"""The way of training that suits a fleet's links."""

from __future__ import annotations

from ...module_utils.contract.published import Estimate, Recommendation
from . import wording

STEP_SECONDS = 1  # The doctor cannot know the model's, so it says what it assumes.
HIDDEN_SHARE = 0.5  # DDP sends gradients during the backward pass, which hides an exchange as long as this.


def for_links(estimate: Estimate, has_equal_gpus: bool) -> Recommendation:
    steps, assumed = estimate["seconds"] / STEP_SECONDS, f"With steps of about {STEP_SECONDS} s"
    if steps <= HIDDEN_SHARE:
        return Recommendation(method="none", reason=f"{assumed}, plain DDP suits these links.")
    if steps / 2 <= HIDDEN_SHARE:
        reason = f"{assumed}, DDP would wait for the links, and half the bytes would end that"
        return Recommendation(method="bf16", reason=f"{reason}: {wording.give('job_compression=bf16')}.")
    reason = f"{assumed}, DDP would spend {1 - 1 / (1 + steps - HIDDEN_SHARE):.0%} of its time waiting"
    if has_equal_gpus:
        return Recommendation(method="diloco", reason=f"{reason}: {wording.give('job_compression=diloco')}.")
    reason += f", and the GPUs are unequal: {wording.give('job_islands=true')}."
    return Recommendation(method="islands", reason=reason)


def for_pods() -> Recommendation:
    reason = f"A pod trains with other hosts only as an island: {wording.give('job_islands=true')}."
    return Recommendation(method="islands", reason=reason)
