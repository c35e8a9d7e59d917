"""One job under a seeded series of faults. `make chaos` runs it."""

import os
import random
import re
from contextlib import contextmanager
from functools import partial
from itertools import pairwise, product

import pytest

from ..waiting import holds_for, wait_for
from . import faults
from .harness import JOBS, STATE

pytestmark = pytest.mark.chaos

SEED = int(os.environ.get("CHAOS_SEED", "1"))
FAULTS = 30
HOSTS = ["node1", "node2", "node3"]
PEER_TIMEOUT = 8
HOME = f"{STATE}/data/home"


def ledger(fleet, host):
    """(launch's attempt, event, step, time) for all that this host's worker has done."""
    text = fleet.lab.host(host).run(f"cat {STATE}/data/home/ledger", check=False).stdout
    rows = re.findall(r"^(\d+) (\w+) (\d+) (\d+) ([\d.]+)$", text, re.M)
    return [(int(attempt), event, int(step), int(size), float(at)) for attempt, event, step, size, at in rows]


@contextmanager
def at_once(action, fleet, host):
    action(fleet, host)
    yield


@contextmanager
def wiped(fleet, host):
    with faults.killed_container(fleet, host):
        faults.wipe_job(fleet, host, "chaos")
        yield


@contextmanager
def crash_loop(fleet, host):
    """Until it is left out, or for as long as the fault lasts."""
    with fleet.lab.host(host).changed(f"touch {HOME}/crash", f"rm {HOME}/crash"):
        yield


def slowed(fleet, host):
    return fleet.lab.host(host).changed(f"touch {HOME}/slow", f"rm {HOME}/slow")


def hang(fleet, host):
    fleet.lab.host(host).run(f"touch {HOME}/hang")


def await_all(fleet, seconds=150):
    """Hosts that the faults have made look bad are taken back."""

    def all_train():
        job = fleet.job()
        assert not job["ended_at"], job
        if job.get("left_out"):
            fleet.cli("readmit", ok=None)
        return job["state"] == "running" and all(job["nodes"].get(h, {}).get("procs") for h in HOSTS) and job

    return wait_for(all_train, "all hosts to train", seconds)


def await_progress(fleet):
    def saves():
        return sum(row[1] == "saved" for host in HOSTS for row in ledger(fleet, host))

    before = saves()
    wait_for(lambda: saves() > before + len(HOSTS), "progress", 180)


def launch(fleet):
    job = {"job_name": "chaos", "job_src": str(JOBS), "job_script": "keeps_a_ledger.py", "job_min_nodes": 2}
    patience = {"job_peer_timeout": PEER_TIMEOUT, "job_stall_timeout": 15, "job_stop_grace": 3}
    fleet.play("site", **job, **patience, job_max_restarts=5 * FAULTS, job_wait=False)


KINDS = {
    "worker hangs": partial(at_once, hang),
    "crash loop": crash_loop,
    "slow host": slowed,
    "worker killed": partial(at_once, partial(faults.kill_workers, script="keeps_a_ledger.py")),
    "torchrun killed": partial(at_once, faults.kill_torchrun),
    "container killed": faults.killed_container,
    "power cut": faults.powered_off,
    "link silent": faults.silenced,
    "disk wiped": wiped,
}


def test_a_job_finishes_despite_thirty_faults_and_never_splits_or_loses_a_checkpoint(fleet):
    launch(fleet)
    dice = random.Random(SEED)

    for number in range(FAULTS):
        kind, host, seconds = dice.choice(list(KINDS)), dice.choice(HOSTS), dice.choice([0, 3, 12, 20])
        if kind == "disk wiped":  # Nothing can save a checkpoint whose last copy is destroyed.
            await_all(fleet)
        if kind == "disk wiped" or dice.random() < 0.6:  # The others strike during the recovery.
            await_progress(fleet)
        print(f"fault {number + 1}: {kind} on {host} for {seconds} s")
        with KINDS[kind](fleet, host):
            holds_for(lambda: True, "the fault", seconds)

    await_all(fleet, 300)
    await_progress(fleet)
    fleet.lab.host("node1").run(f"touch {STATE}/data/home/release")
    for host in HOSTS:
        record = fleet.await_job("succeeded", host)
    print(f"{record['attempt']} attempts; causes: {[restart['cause'] for restart in record['restarts']]}")

    rows = sorted((row for host in HOSTS for row in ledger(fleet, host)), key=lambda row: row[-1])
    assert min(size for *_, size, _ in rows) >= 2
    assert all(earlier[0] <= later[0] for earlier, later in pairwise(rows)), "two attempts ran at once"
    # A checkpoint is complete once every rank has saved it.
    saves = [(attempt, step, size) for attempt, event, step, size, _ in rows if event == "saved"]
    complete = [
        (attempt, step) for attempt, step, size in set(saves) if saves.count((attempt, step, size)) == size
    ]
    for attempt, _, step, *_ in (row for row in rows if row[1] == "resumed"):
        assert step >= max((saved for earlier, saved in complete if earlier < attempt), default=0)


def test_a_single_fault_is_blamed_on_its_host_and_a_slow_host_is_left_alone(fleet):
    launch(fleet)
    kinds = (
        "worker hangs",
        "worker killed",
        "crash loop",
        "torchrun killed",
        "container killed",
        "link silent",
    )
    trials = [*product(kinds, HOSTS), *product(["worker stopped"], HOSTS)]
    strikes = KINDS | {"worker stopped": partial(faults.paused_workers, script="keeps_a_ledger.py")}
    wrong = []
    for kind, host in trials:
        await_all(fleet)
        await_progress(fleet)
        attempt = await_all(fleet)["attempt"]

        def cause(attempt=attempt):
            return next(
                (each["cause"] for each in fleet.job()["restarts"] if each["attempt"] > attempt), None
            )

        with strikes[kind](fleet, host):
            if (kind, host) != ("container killed", "node1"):  # Only the leader names a cause.
                wait_for(cause, f"a restart after {kind} on {host}", 90)
        named = wait_for(cause, "its cause")
        print(f"{kind} on {host}: {named}")
        wrong += [named] * (not named.startswith(f"{host}: "))

    await_all(fleet)
    await_progress(fleet)
    attempt = await_all(fleet)["attempt"]
    with slowed(fleet, "node2"):
        holds_for(lambda: fleet.job()["attempt"] == attempt, "the attempt", 45)
    assert len(wrong) <= 0.05 * len(trials), wrong
