"""Finds the failure that started it all among a node's workers. Pure."""

from __future__ import annotations

import math
import re
import signal
from collections import deque
from dataclasses import dataclass, field

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import Failure
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reasons import Reason
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Suspect

KEPT_LINES = 80
SHOWN_WITHOUT_TRACEBACK = 20
LONGEST_SHOWN_LINE = 2000
REACTION = 2  # The doubt of a failure that is only the reaction to a lost peer.
TRACEBACK = "Traceback (most recent call last)"
# What the other ranks say when one has died or hangs.
PEER_LOSS = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|ncclRemoteError|remote process exited"
    r"|Failed to recv, got 0 bytes|Timed out waiting \d+ms for|Watchdog caught collective operation timeout"
)
GPU_TROUBLES: dict[str, tuple[Reason, str]] = {
    r"CUDA out of memory|CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED|Cuda failure 2 ": (
        "worker_failed",
        "ran out of GPU memory. Lower the batch size, or see what else uses the GPU",
    ),
    r"fallen off the bus|GPU is lost|No CUDA GPUs are available|no CUDA-capable device is detected": (
        "gpu_lost",
        "has lost its GPU",
    ),
    r"CUDA error: (unspecified launch failure|unknown error|uncorrectable ECC error)": (
        "gpu_lost",
        "met a GPU that has failed or vanished",
    ),
}
KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)
CHILD_KILLED = re.compile("by signal: Killed|SIGKILL")  # As a DataLoader and torchrun say it.
OOM_KILLED = "was ended by the host's OOM killer. Use less memory, as with fewer DataLoader workers"
HIDDEN_CRASH = "exited with status 0, but a worker that it had started has crashed"
# The store goes with the torchrun that holds it. All who still use it then warn of that, with a C++ stack.
STORE_GONE = re.compile(
    r"\[W[^\]]*TCPStore\.cpp:\d+\] \[c10d\] \w+ failed|\[W.* flag on TCPStore"
    r"|has failed to shutdown the rendezvous"
)
LINES_BEFORE_STACK = 3
CXX_STACK = re.compile(r"(\[rank\d+\]: ?)?(Exception raised from |frame #\d+: |<omitting python)")


@dataclass
class Trail:
    """The last output of one process, and how it ended."""

    lines: deque[str] = field(default_factory=lambda: deque(maxlen=KEPT_LINES))
    traceback_at: float | None = None
    status: int | None = None
    ended_at: float = 0
    signalled: bool = False  # It was told to stop.
    out_of_memory: bool = False  # The kernel has killed one of the node's processes for memory.
    ending: str | None = None  # In place of what its status says.
    is_in_store_warning: bool = False
    since_peer_loss: float = math.inf  # In lines, other than those of C++ stacks.

    def without_noise(self, lines: list[str]) -> list[str]:
        """A C++ stack says nothing if it only follows from another process's end."""
        kept = []
        for line in lines:
            is_stack = bool(CXX_STACK.match(line))
            is_continued = self.is_in_store_warning and (is_stack or not line)
            self.is_in_store_warning = is_continued or bool(STORE_GONE.search(line))
            if not (self.is_in_store_warning or (is_stack and self.since_peer_loss < LINES_BEFORE_STACK)):
                kept.append(line)
                self.since_peer_loss = 0 if PEER_LOSS.search(line) else self.since_peer_loss + 1
        return kept

    def extend(self, lines: list[str], now: float) -> None:
        self.lines.extend(lines)
        if any(TRACEBACK in line for line in lines):
            self.traceback_at = now

    def end(self, status: int, now: float, *, signalled: bool = False) -> None:
        self.status, self.ended_at, self.signalled = status, now, signalled

    def suspect(self, *, host: str, name: str, rank: int | None) -> Suspect | None:
        lines = [line[:LONGEST_SHOWN_LINE] for line in self.lines]
        start = next((index for index, line in enumerate(lines) if TRACEBACK in line), None)
        # A rank that has raised may still be on its way out when it is told to stop.
        if not self.status or (self.signalled and start is None):
            return None
        output = "\n".join(lines[-SHOWN_WITHOUT_TRACEBACK if start is None else start :])
        was_killed = self.status in KILLED or bool(CHILD_KILLED.search(output))
        troubles = [trouble for pattern, trouble in GPU_TROUBLES.items() if re.search(pattern, output)]
        reason, ending = troubles[0] if troubles else ("worker_failed", self.ending or _ending(self.status))
        ending = OOM_KILLED if self.out_of_memory and was_killed else ending
        return Suspect(
            failure=Failure(host=host, rank=rank, reason=reason, message=f"{name} {ending}", output=output),
            doubt=REACTION * bool(PEER_LOSS.search(output) and not troubles) + self.signalled,
            at=self.ended_at if start is None or self.traceback_at is None else self.traceback_at,
        )


def _ending(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    hint = "; the kernel does that when memory runs out" if -status == signal.SIGKILL else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}){hint}"
