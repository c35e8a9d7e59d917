"""Keeps a launcher inside the job from forming a world of its own, in which each host would train alone."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from . import vitals
from .events import tell

# torchrun waits only 300 s for the other nodes' workers, and has no option for that. If it then takes the
# store with it, they are killed. 20 days still fit the 32 bits in which torch counts milliseconds.
EXIT_BARRIER_SECONDS = 20 * 86400
LOOPBACK = ("localhost", "127.", "::1")
NESTED = (
    "the script starts torchrun itself, so each worker would train in a world of its own. wiretrain has "
    "already started it under torchrun."
)
TOO_SMALL = (
    "job_command starts a torchrun that does not span the job's {} hosts. Leave out --standalone, --nnodes "
    "and the master's address, or give the launcher $NNODES, $NODE_RANK, $MASTER_ADDR and $MASTER_PORT. "
    "If each host is meant to work alone, set WIRETRAIN_SEPARATE_WORLDS=1 in job_env."
)


def check_launch(launch_agent: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    """torchrun, Accelerate and others all go through launch_agent."""
    if os.environ.get("WIRETRAIN_SEPARATE_WORLDS") != "1":
        if int(os.environ.get("WIRETRAIN_WORKER_OF", "1")) > 1:
            tell(problem=NESTED, reason="nested_launcher")
            sys.exit(1)
        hosts = 1 if "WIRETRAIN_WORKER_OF" in os.environ else int(os.environ.get("PET_NNODES", "1"))
        if config.max_nodes < hosts or (hosts > 1 and config.rdzv_endpoint.startswith(LOOPBACK)):
            tell(problem=TOO_SMALL.format(hosts), reason="refused")
            sys.exit(1)
    tell(launcher=os.getpid())
    return launch_agent(config, *args, **kwargs)


def wait_long(agent: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return agent(*args, **{"exit_barrier_timeout": EXIT_BARRIER_SECONDS, **kwargs})


def watch_world(init_process_group: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Tell the supervisor of a default group that is larger than this host's share."""
    vitals.start()  # For a worker that no launcher has given a rank.
    result = init_process_group(*args, **kwargs)
    size = sys.modules["torch.distributed.distributed_c10d"].get_world_size()
    share = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("NPROC_PER_NODE", "1"))
    method = str(kwargs.get("init_method") or "".join(map(str, args[1:2])))
    master = method.removeprefix("tcp://") if method.startswith("tcp://") else os.getenv("MASTER_ADDR", "")
    if size not in (1, share) and not master.startswith(LOOPBACK):
        tell(joined=True)
    return result
