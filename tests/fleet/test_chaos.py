"""One job under a seeded series of faults. `make chaos` runs it."""

import os
import random
import re
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import pytest

from ..waiting import holds_for, wait_for
from . import faults
from .harness import JOBS, STATE

pytestmark = pytest.mark.chaos

SEED = int(os.environ.get("CHAOS_SEED", "1"))
FAULTS = 30
HOSTS = ["node1", "node2", "node3"]
PEER_TIMEOUT = 8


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


KINDS = {
    "worker killed": partial(at_once, partial(faults.kill_workers, script="keeps_a_ledger.py")),
    "torchrun killed": partial(at_once, faults.kill_torchrun),
    "container killed": faults.killed_container,
    "power cut": faults.powered_off,
    "link silent": faults.silenced,
    "disk wiped": wiped,
}


def test_a_job_finishes_despite_thirty_faults_and_never_splits_or_loses_a_checkpoint(fleet):
    job = {"job_name": "chaos", "job_src": str(JOBS), "job_script": "keeps_a_ledger.py", "job_min_nodes": 2}
    fleet.play("site", **job, job_max_restarts=3 * FAULTS, job_peer_timeout=PEER_TIMEOUT, job_wait=False)
    dice = random.Random(SEED)

    def await_progress():
        saves = len([row for row in ledger(fleet, "node1") if row[1] == "saved"])
        wait_for(
            lambda: len([row for row in ledger(fleet, "node1") if row[1] == "saved"]) > saves, "progress", 180
        )

    for number in range(FAULTS):
        kind, host, seconds = dice.choice(list(KINDS)), dice.choice(HOSTS), dice.choice([0, 3, 12, 20])
        if kind == "disk wiped":  # Nothing can save a checkpoint whose last copy is destroyed.
            faults.await_attempt(fleet, 1, on=HOSTS)
        if kind == "disk wiped" or dice.random() < 0.6:  # The others strike during the recovery.
            await_progress()
        print(f"fault {number + 1}: {kind} on {host} for {seconds} s")
        with KINDS[kind](fleet, host):
            holds_for(lambda: True, "the fault", seconds)

    faults.await_attempt(fleet, 1, on=HOSTS, seconds=300)
    await_progress()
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
