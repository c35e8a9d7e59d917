"""Keeps a launcher inside the job from forming a world of its own, in which each host would train alone."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any

from . import vitals
from .events import tell

EXIT_BARRIER_SECONDS = 20 * 86400  # As for wiretrain's own torchrun.
ON_PURPOSE = "If each host is meant to work alone, set WIRETRAIN_SEPARATE_WORLDS=1 in job_env."
LOOPBACK = ("localhost", "127.", "::1")


def objection(nodes: int, endpoint: str) -> str | None:
    """To a torchrun that would form a world of up to so many nodes."""
    if os.environ.get("WIRETRAIN_SEPARATE_WORLDS") == "1":
        return None
    if int(os.environ.get("WIRETRAIN_WORKER_OF", "1")) > 1:
        return (
            "the script starts torchrun itself, so each worker would train in a world of its own. wiretrain "
            "has already started it under torchrun. Run it through job_command instead."
        )
    wanted = 1 if "WIRETRAIN_WORKER_OF" in os.environ else int(os.environ.get("PET_NNODES", "1"))
    if nodes < wanted or (wanted > 1 and endpoint.startswith(LOOPBACK)):
        return (
            f"job_command starts a torchrun that does not span the job's {wanted} hosts. Leave out "
            "--standalone, --nnodes and the master's address, or give the launcher $NNODES, $NODE_RANK, "
            f"$MASTER_ADDR and $MASTER_PORT. {ON_PURPOSE}"
        )
    return None


def guard_launcher(api: ModuleType) -> None:
    """torchrun, Accelerate and others all go through launch_agent."""
    launch_agent = api.launch_agent

    @functools.wraps(launch_agent)
    def guarded(config: Any, *args: Any, **kwargs: Any) -> Any:
        if problem := objection(config.max_nodes, config.rdzv_endpoint):
            tell(problem=problem)
            raise SystemExit(1)
        tell(launcher=os.getpid())
        return launch_agent(config, *args, **kwargs)

    agent = functools.partial(api.LocalElasticAgent, exit_barrier_timeout=EXIT_BARRIER_SECONDS)
    vars(api).update(launch_agent=guarded, LocalElasticAgent=agent)


def watch_groups(c10d: ModuleType) -> None:
    """Tell the supervisor of a default group that is larger than this host's share."""
    init_process_group = c10d.init_process_group

    @functools.wraps(init_process_group)
    def watched(*args: Any, **kwargs: Any) -> None:
        vitals.start()  # For a worker that no launcher has given a rank.
        init_process_group(*args, **kwargs)
        share = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("NPROC_PER_NODE", "1"))
        method = str(kwargs.get("init_method") or "".join(map(str, args[1:2])))
        master = (
            method.removeprefix("tcp://") if method.startswith("tcp://") else os.getenv("MASTER_ADDR", "")
        )
        if c10d.get_world_size() not in (1, share) and not master.startswith(LOOPBACK):
            tell(joined=True)

    vars(c10d)["init_process_group"] = watched
