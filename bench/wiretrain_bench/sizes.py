"""How the cost grows with the number of files, the log and the fleet: at a usual size and ten times that."""

from __future__ import annotations

import json
import shlex
import subprocess
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any, cast

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import Order
from wiretrain_lab import Lab
from wiretrain_node.control.leader import Leader
from wiretrain_node.control.restart_world import RestartWorld
from wiretrain_node.control.verdicts import first_record

from .results import Row, Target, alternate, ratio
from .rig import JOBS, Rig, timed

LITTER = JOBS / "litter.py"
LOG_SECONDS = 35


def files(lab: Lab, repeats: int) -> Iterator[Row]:
    """Every run has new files, so that none is skipped as known."""
    rig = Rig(lab, 3)
    with rig.provisioned():
        _train(rig, "nothing")  # Fills the caches.
        # First, as a job that follows one with much code spends time on deleting that.
        empty = alternate({"empty job": partial(_train, rig, "nothing")}, repeats=repeats)
        for what, measure, counts in (
            ("Output", _output, (2000, 20_000)),
            ("A checkpoint", _checkpoint, (500, 5000)),
            ("job_src", _code, (2000, 20_000)),
        ):
            for count in counts:
                runs = alternate(measure(rig, count), repeats=repeats) | empty
                allowed = median(runs["empty job"]) + 3 * median(runs["tar"])
                yield Row(
                    f"{what} of {count} files, s",
                    runs,
                    Target(median(runs["wiretrain"]), " s", at_most=allowed),
                )


def log(lab: Lab, repeats: int) -> Iterator[Row]:
    rig = Rig(lab, 3)
    with rig.provisioned():
        for megabytes in (10, 100):
            contenders = {
                "quiet job": partial(_train, rig, "log", "0", str(LOG_SECONDS)),
                "wiretrain": partial(_train, rig, "log", str(megabytes), str(LOG_SECONDS)),
            }
            runs = alternate(contenders, repeats=repeats)
            yield Row(
                f"{megabytes} MB of log, s",
                runs,
                Target(ratio(runs, "wiretrain", "quiet job"), "x", at_most=1.2),
            )


def fleet(lab: Lab, repeats: int) -> Iterator[Row]:
    """No host is contacted."""
    runs = {str(size): [_decision_ms(size) for _ in range(5 * repeats)] for size in (200, 2000)}
    yield Row("The leader's decision by nodes, ms", runs, Target(ratio(runs, "2000", "200"), "x", at_most=15))
    for size in (20_000, 200_000):
        inventory = lab.folder / "too-many"
        inventory.parent.mkdir(parents=True, exist_ok=True)
        inventory.write_text(f"[gpus]\ngpu[1:{size}].example\n")
        commands = {
            "loading it": ["ansible", "nothing", "-i", str(inventory), "--list-hosts"],
            "wiretrain": ["sh", "-c", '! wiretrain plan -i "$0"', str(inventory)],
        }
        runs = alternate(
            {name: partial(timed, each, lab.folder) for name, each in commands.items()}, repeats=repeats
        )
        yield Row(
            f"Refusing {size} hosts, s",
            runs,
            Target(ratio(runs, "wiretrain", "loading it"), "x", at_most=1.5),
        )


def _train(rig: Rig, *arguments: str, **variables: Any) -> float:
    job = {"job_name": uuid.uuid4().hex[:8], "job_src": str(JOBS), "job_script": LITTER.name}
    return rig.play("train", **job | variables, job_args=arguments)


def _litter(rig: Rig, count: int) -> str:
    folder = rig.lab.folder / uuid.uuid4().hex[:8]
    timed([sys.executable, str(LITTER), "files", str(folder), str(count)], rig.lab.folder)
    (folder / LITTER.name).write_bytes(LITTER.read_bytes())
    return str(folder)


def _ssh(rig: Rig, index: int) -> str:
    command = ["ansible-inventory", "-i", str(rig.inventory), "--host", rig.hosts[index].name]
    host = json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    key = shlex.quote(host["ansible_ssh_private_key_file"])
    return f"ssh {host['ansible_ssh_common_args']} -i {key} {host['ansible_user']}@{host['ansible_host']}"


def _send(rig: Rig, count: int) -> float:
    """To all hosts at once."""
    folder, place = _litter(rig, count), f"/var/tmp/{uuid.uuid4().hex}"
    copies = (
        f"tar -c -C {folder} . | {_ssh(rig, index)} 'mkdir {place} && tar -x -C {place}'"
        for index in range(3)
    )
    return timed(["bash", "-ec", " & ".join(copies) + " & wait -n; wait -n; wait -n"], rig.lab.folder)


def _bring(rig: Rig, count: int) -> float:
    """With the making of the files, which the job's time includes too."""
    place = f"/var/tmp/{uuid.uuid4().hex}"
    remote = f"python3 - files {place} {count} && tar -c -C {place} ."
    local = f"{_ssh(rig, 0)} '{remote}' <{LITTER} | tar -x --one-top-level={uuid.uuid4().hex}"
    return timed(["bash", "-eo", "pipefail", "-c", local], rig.lab.folder)


def _code(rig: Rig, count: int) -> dict[str, Callable[[], float]]:
    def send() -> float:
        seconds = _train(rig, "nothing", job_src=_litter(rig, count))
        _train(rig, "nothing")  # Deletes that code from the hosts, which the next run should not pay for.
        return seconds

    return {"tar": partial(_send, rig, count), "wiretrain": send}


def _output(rig: Rig, count: int) -> dict[str, Callable[[], float]]:
    return {
        "tar": partial(_bring, rig, count),
        "wiretrain": partial(_train, rig, "files", "/job/output", str(count)),
    }


def _checkpoint(rig: Rig, count: int) -> dict[str, Callable[[], float]]:
    job = partial(
        _train, rig, "files", "out", str(count), job_checkpoint_dir="out", job_fetch=["!checkpoint/"]
    )
    return {"tar": partial(_send, rig, count), "wiretrain": job}


def _decision_ms(size: int) -> float:
    """The costliest one: all nodes are ready, and an attempt begins."""
    seat = {"address": "10.100.0.1", "alias": "", "node_rank": 0, "first_rank": 0, "procs": 1}
    nodes = {f"gpu{number}": seat for number in range(size)}
    launch: Any = defaultdict(lambda: None, nodes=nodes, leader="gpu0", join_timeout=90, peer_timeout=20)
    leader = Leader(
        launch,
        first_record(cast(Order, {"launch": launch, "issued": ""}), time_of_day=0),
        RestartWorld,
        0,
        clock=0,
    )
    for host in nodes:
        report: Any = defaultdict(list, host=host, phase="ready", attempt=0)
        leader.hear(report, 0)
    began = time.perf_counter()
    if leader.decide(0)["attempt"] != 1:
        raise RuntimeError("no attempt has begun")
    return 1000 * (time.perf_counter() - began)
