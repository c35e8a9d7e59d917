"""Why a launch has failed, stopped or is waiting, as a code that programs may compare.

A node stores the code beside its sentence about the cause. It never names a playbook or a verb,
as it cannot know which the reader uses: the controller adds the remedy that belongs to the code.
"""

from typing import Literal

Reason = Literal[
    # Of a failure.
    "worker_failed",  # One of the job's own processes has failed or hung.
    "gpu_lost",
    "killed",  # Something else than wiretrain has told a worker to end.
    "refused",  # The job asks for something that wiretrain would get wrong.
    "nested_launcher",  # The script starts a torchrun of its own.
    "unfit",  # The node cannot run the job, as with a full disk.
    "node_restarted",
    "silent",  # The host has stopped answering, or has never answered.
    "no_path",  # Two hosts that answer the leader cannot reach each other.
    "no_majority",  # Too few hosts are in touch to rule out another leader.
    "lease_expired",  # The node has stopped its workers, as it has not heard from the leader.
    "never_joined",
    "taken",  # Another job holds the host.
    "other_release",
    # Of a stop.
    "requested",
    "replaced",
    "timeout",
    # Of a wait.
    "leaderless",
    "short_of_hosts",  # Too few are there for the next attempt, or for a majority.
]
# A restart would only meet the same refusal again.
INCURABLE: tuple[Reason, ...] = ("refused", "nested_launcher")
