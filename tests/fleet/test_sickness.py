"""What the user sees of a slow, hung or lost host."""

import json
import re

from ..waiting import wait_for
from . import faults
from .harness import JOBS, STATE

LOOP = """
    import os, pathlib, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    def load_batch(token="hunter2"):
        time.sleep(0.2 if dist.get_rank() == 1 else 0.02)
        while dist.get_rank() == 2 and pathlib.Path("/job/output/hang").exists():
            time.sleep(1)
    while True:
        load_batch()
        model(torch.ones(8)).sum().backward()
        optimizer.step()
"""


def test_a_straggler_and_then_a_hang_are_named_and_nothing_is_killed(mesh):
    job = {"job_src": mesh.code(train=LOOP), "job_script": "train.py", "job_name": "sick"}
    mesh.cli("train", "--detach", **job)

    (pace,) = wait_for(lambda: json.loads(mesh.cli("status", "--json").stdout)["paces"], "a pace")
    assert (pace["straggler"], pace["peer"] > pace["link"]) == ("node2", True)
    assert "wiretrain_worker_steps_per_second{" in mesh.cli("status", "--prometheus").stdout

    mesh.lab.host("node3").run(f"touch {STATE}/data/output/hang")
    stall = wait_for(lambda: mesh.job().get("stall"), "the warning", 180)
    shown = mesh.cli("stacks", "--json").stdout
    odd, others = json.loads(shown)["groups"]
    assert (stall["host"], odd["workers"]) == ("node3", [{"host": "node3", "rank": 2}])
    assert (odd["stack"][-1], len(others["workers"])) == ("train.py:9 load_batch", 2)
    assert "hunter2" not in shown
    assert "train.py:9 load_batch" in mesh.cli("status").stdout

    mesh.lab.host("node3").run(f"rm {STATE}/data/output/hang")
    wait_for(lambda: "stall" not in mesh.job(), "the warning to end")
    assert mesh.job()["attempt"] == 1
    mesh.cli("stop")
    assert mesh.job()["pace"]["waited"] > mesh.job("node2")["pace"]["waited"]


def test_readmit_takes_back_a_host_that_was_left_out(mesh):
    script = """
        import os, time
        assert os.environ["WIRETRAIN_HOST"] != "node3" or int(os.environ["WIRETRAIN_ATTEMPT"]) > 2
        time.sleep(600)
    """
    job = {"job_src": mesh.code(train=script), "job_script": "train.py", "job_name": "loop"}
    mesh.cli("train", "--detach", **job, job_min_nodes=2, ok=None)
    faults.await_attempt(mesh, 3, on=["node1", "node2"])
    assert "Left out after repeated failures: node3" in mesh.cli("status").stdout

    mesh.cli("readmit")

    faults.await_attempt(mesh, 4, on=["node1", "node2", "node3"])
    mesh.cli("stop")


def test_the_command_that_a_lost_leaders_error_prints_resumes_on_the_others(fleet):
    flags = ["-e", "job_peer_timeout=5", "-e", "job_recovery_timeout=5", "-e", "job_max_restarts=1"]
    command = ["wiretrain", "run", "-i", str(fleet.inventory), *flags, "-e", f"job_src={JOBS}"]
    ledger = f"cat {STATE}/data/home/ledger"
    with fleet.background([*command, "-e", "job_script=keeps_a_ledger.py"]) as (process, log):
        wait_for(lambda: "saved" in fleet.lab.host("node2").run(ledger, check=False).stdout, "a save", 300)
        with faults.powered_off(fleet, "node1"):
            assert process.wait(240)
            (remedy,) = re.findall(r"To go on without node1, run `(.*?)`", " ".join(log.read_text().split()))
            fleet.run(["sh", "-c", f"{remedy} --detach"])
            job = faults.await_attempt(fleet, 1, on=["node2", "node3"], leader="node2")

    assert job["number"] == 2
    wait_for(
        lambda: re.search(r"resumed [1-9]\d* 2 ", fleet.lab.host("node2").run(ledger).stdout), "the resume"
    )
    wait_for(lambda: fleet.job("node1")["ended_at"], "the old leader to give up")
    assert fleet.job("node2")["attempt"] == 1
