"""Seconds from a fault to the next training step: wiretrain with its defaults, and stock torchrun."""

from __future__ import annotations

import json
import math
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from statistics import median

from wiretrain_lab import Host, Lab

from .faults import signal_workers
from .results import Row, Target
from .rig import JOBS, STATE, Rig

PATIENCE_SECONDS = 75  # Stock torchrun would wait half an hour for a silent host.
TRAINING_SECONDS = 16  # Before each fault.
PEER_TIMEOUT = 20  # The default.

Context = Callable[[Lab], AbstractContextManager[None]]


def command(lab: Lab, verb: str, **variables: object) -> None:
    arguments = ["wiretrain", verb, "-i", str(lab.inventory), "-e", json.dumps(variables)]
    subprocess.run(arguments, cwd=lab.folder, check=True, stdout=subprocess.DEVNULL, timeout=600)


def as_worker(host: Host, flags: str = "") -> str:
    user = json.loads(host.run(f"cat {STATE}/node.json").stdout)["user"]
    return f"docker exec {flags} --user={user} wiretrain"


@contextmanager
def wiretrain(lab: Lab) -> Iterator[None]:
    command(
        lab,
        "train",
        job_src=str(JOBS),
        job_script="ticking.py",
        job_min_nodes=2,
        job_wait=False,
        job_rerun=True,
    )
    try:
        yield
    finally:
        command(lab, "stop")


@contextmanager
def stock(lab: Lab) -> Iterator[None]:
    """In the same nodes and over the same tunnel, with only what it needs to restart there."""
    variables = "--env=GLOO_SOCKET_IFNAME=wg0 --env=TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
    for number, host in enumerate(lab.hosts, 1):
        host.put(f"{STATE}/data/ticking.py", (JOBS / "ticking.py").read_bytes())
        host.run(
            f"{as_worker(host, f'--detach {variables}')} python3 -m torch.distributed.run --nnodes=2:3 "
            "--max_restarts=3 --rdzv_backend=c10d --rdzv_endpoint=10.100.10.1 "
            f"--rdzv_conf=is_host={int(number == 1)} "
            f"--local_addr=10.100.10.{number} /job/ticking.py"
        )
    try:
        yield
    finally:
        for host in lab.hosts:
            kill(host)


def kill(host: Host) -> None:
    host.run(f"{as_worker(host)} sh -c 'kill -KILL -1'", check=False)


@contextmanager
def killed(lab: Lab) -> Iterator[None]:
    kill(lab.hosts[-1])
    yield


@contextmanager
def crashed(lab: Lab) -> Iterator[None]:
    signal_workers(lab.hosts[-1], "KILL", "ticking.py")
    yield


def vanished(lab: Lab) -> AbstractContextManager[None]:
    return lab.hosts[-1].unplugged()


def leader_vanished(lab: Lab) -> AbstractContextManager[None]:
    return lab.hosts[0].unplugged()


# Each with the most seconds that it should cost.
FAULTS: dict[str, tuple[Context, int]] = {
    "a node's workers are killed": (crashed, 4),
    "a node's torchrun and workers are killed": (killed, 4),
    "a host vanishes silently": (vanished, PEER_TIMEOUT + 8),
    "the leader vanishes silently": (leader_vanished, PEER_TIMEOUT + 8),
}


def first_step(lab: Lab, *, after: float) -> float | None:
    """When a process that began after this time took its first step. The lab's hosts share one clock."""

    host, deadline = lab.hosts[1], time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        times = [float(word) for word in host.run(f"cat {STATE}/data/home/ticks", check=False).stdout.split()]
        if times and times[0] > after:
            return times[1]
        time.sleep(1)
    return None


def measure(lab: Lab, launcher: Context, fault: Context) -> float | None:
    """None if training has not gone on within the patience."""
    launched = time.time()
    with launcher(lab):
        if first_step(lab, after=launched) is None:
            raise TimeoutError(f"{launcher.__name__} did not start training.")
        time.sleep(TRAINING_SECONDS)
        struck = time.time()
        with fault(lab):
            resumed = first_step(lab, after=struck)
    return resumed and round(resumed - struck, 1)


def run(lab: Lab, *, repeats: int) -> dict[str, dict[str, list[float | None]]]:
    command(lab, "up")
    launchers: dict[str, Context] = {"wiretrain": wiretrain, "stock torchrun": stock}
    seconds: dict[str, dict[str, list[float | None]]] = {
        what: {name: [] for name in launchers} for what in FAULTS
    }
    for _ in range(repeats):
        for what, (fault, _) in FAULTS.items():
            for name, launcher in launchers.items():
                seconds[what][name].append(measure(lab, launcher, fault))
    return seconds


def part(lab: Lab, repeats: int) -> Iterator[Row]:
    with Rig(lab, 3).cleared():
        seconds = run(lab, repeats=repeats)
    for fault, launchers in seconds.items():
        runs = {name: [took or math.inf for took in each] for name, each in launchers.items()}
        yield Row(fault, runs, Target(median(runs["wiretrain"]), " s", at_most=FAULTS[fault][1]))
