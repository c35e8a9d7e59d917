"""Sees to it that a job's launchers and scripts form one world."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from . import outcomes, vitals
from .events import refuse, tell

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
TOO_LARGE = "job_command starts a torchrun that waits for {} hosts, and the job has {}. Give it $NNODES."
WRONG_NODE_RANK = (
    "job_command gives torchrun the node rank {}, and this host's is {}, so the world would never form. "
    "Give the launcher $NODE_RANK, also in place of a machine_rank in its configuration file."
)
OTHER_STORE = (
    "the script looks for the other ranks at {}, and torchrun has them meet at {}, so it would wait for "
    "ever. Leave MASTER_ADDR, MASTER_PORT and init_method as torchrun has set them."
)
OTHER_SEAT = (
    "the script joins as rank {} of {}, and torchrun has started it as rank {} of {}, so the world would "
    "never form. Leave rank and world_size out of init_process_group, and RANK and WORLD_SIZE as they are."
)
UNUSED_WORLD = (
    "Accelerate has found no GPU, and so would train a model of its own in each of the {} workers. To train "
    "on CPUs, give Trainer --use_cpu, or Accelerator cpu=True."
)
# What torchrun has told a worker, before the script could change it. Its children inherit this.
AS_STARTED = "WIRETRAIN_AS_STARTED"
TORCHRUNS_WORDS = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE")


def note_start() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        words = [str(os.getpid()), *(os.environ.get(name, "") for name in TORCHRUNS_WORDS)]
        os.environ.setdefault(AS_STARTED, " ".join(words))


def check_launch(launch_agent: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    """torchrun, Accelerate and others all go through launch_agent."""
    if os.environ.get("WIRETRAIN_SEPARATE_WORLDS") != "1":
        if int(os.environ.get("WIRETRAIN_WORKER_OF", "1")) > 1:
            tell(problem=NESTED, reason="nested_launcher")
            sys.exit(1)
        is_job_command = "PET_NNODES" in os.environ and "WIRETRAIN_WORKER_OF" not in os.environ
        if is_job_command and (problem := _mistake_in(config)):
            tell(problem=problem, reason="refused")
            sys.exit(1)
    tell(launcher=os.getpid())
    os.environ.pop(AS_STARTED, None)
    outcomes.count()
    os.environ.pop(outcomes.FOLDER, None)  # torchrun watches its workers, and may restart them.
    return launch_agent(config, *args, **kwargs)


def wait_long(agent: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return agent(*args, **{"exit_barrier_timeout": EXIT_BARRIER_SECONDS, **kwargs})


def watch_world(init_process_group: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Refuse a default group that cannot form, and tell the supervisor whether one reaches other hosts."""
    vitals.start()  # For a worker that no launcher has given a rank.
    given = dict(zip(("backend", "init_method", "timeout", "world_size", "rank", "store"), args)) | kwargs
    method = str(given.get("init_method") or "env://")
    master = f"{os.getenv('MASTER_ADDR', '')}:{os.getenv('MASTER_PORT', '')}"
    master = method.removeprefix("tcp://").partition("?")[0] if method.startswith("tcp://") else master
    uses_master = given.get("store") is None and method.startswith(("env://", "tcp://"))
    if uses_master and AS_STARTED in os.environ:
        _check_against_torchrun(master, given.get("rank", -1), given.get("world_size", -1))
    result = init_process_group(*args, **kwargs)
    size = sys.modules["torch.distributed.distributed_c10d"].get_world_size()
    share = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("NPROC_PER_NODE", "1"))
    if size == 1 or (uses_master and master.startswith(LOOPBACK)):
        tell(joined=False)
    elif size != share:  # A group of just this host's size proves neither.
        tell(joined=True)
    return result


def check_accelerator(
    prepare_model: Callable[..., Any], accelerator: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    """Without a GPU, Accelerate joins the world and then ignores it, unless it was told to use the CPU."""
    torch = sys.modules["torch"]
    size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    trains = not kwargs.get("evaluation_mode") and not isinstance(
        model, torch.nn.parallel.DistributedDataParallel
    )
    if trains and accelerator.num_processes == 1 < size and os.getenv("WIRETRAIN_SEPARATE_WORLDS") != "1":
        refuse(UNUSED_WORLD.format(size))
    return prepare_model(accelerator, model, *args, **kwargs)


def _mistake_in(config: Any) -> str | None:
    hosts, own = int(os.environ["PET_NNODES"]), os.environ.get("PET_NODE_RANK", "0")
    rank = str(config.rdzv_configs.get("rank", own)) if config.rdzv_backend == "static" else own
    if config.max_nodes < hosts or (hosts > 1 and config.rdzv_endpoint.startswith(LOOPBACK)):
        return TOO_SMALL.format(hosts)
    if config.min_nodes > hosts:
        return TOO_LARGE.format(config.min_nodes, hosts)
    return WRONG_NODE_RANK.format(rank, own) if rank != own else None


def _check_against_torchrun(master: str, rank: int, size: int) -> None:
    pid, address, port, own_rank, own_size = os.environ[AS_STARTED].split(" ")
    seat = [os.getenv(name) if n < 0 else str(n) for name, n in (("RANK", rank), ("WORLD_SIZE", size))]
    # With the agent's store no rank serves one, so there is nothing at any other port.
    is_unserved = os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True" and not master.endswith(f":{port}")
    spans_hosts = os.getenv("GROUP_WORLD_SIZE", "1") != "1" and seat[1] == own_size
    if is_unserved or (spans_hosts and master.startswith(LOOPBACK)):
        refuse(OTHER_STORE.format(master, f"{address}:{port}"))
    is_misplaced = seat[1] != own_size or (seat[0] == "0" != own_rank)
    if pid == str(os.getpid()) and seat[1] != "1" and is_misplaced:
        refuse(OTHER_SEAT.format(*seat, own_rank, own_size))
