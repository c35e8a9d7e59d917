"""A job outlives lost workers, nodes, hosts and links."""

import json
import re

import pytest

from wiretrain_lab import Link

from ..waiting import holds_for, wait_for
from . import faults
from .checks import assert_job_advances, release, steady
from .faults import await_attempt
from .harness import JOBS, STATE

GPT = {"job_args": ["--steps=240", "--checkpoint-interval=10", "--eval-interval=120", "--width=32"]}


def weights(fleet, job):
    logs = (fleet.log(host.name, job) for host in fleet.lab.hosts)
    (digest,) = {re.search(r"weights sha256 (\w+)", log)[1] for log in logs}
    return digest


def test_an_interrupted_run_ends_with_the_weights_of_an_uninterrupted_one(mesh):
    def saves():
        return mesh.log("node1", "rough").count("saved checkpoint")

    def await_progress(attempt):
        await_attempt(mesh, attempt)
        before = saves()
        wait_for(lambda: saves() > before, "a new checkpoint")

    mesh.play("train", **GPT, job_name="rough", job_max_restarts=3, job_peer_timeout=10, job_wait=False)
    await_progress(1)
    faults.kill_workers(mesh, "node2", "gpt.py")
    await_progress(2)
    with faults.silenced(mesh, "node3"):
        mesh.await_job("restarting")
        assert "waiting for the leader" in mesh.await_job("restarting", "node3")["detail"]
    await_progress(3)
    with faults.powered_off(mesh, "node1"):
        wait_for(lambda: mesh.job("node2")["leader"] != "node1", "another leader")
    with faults.killed_container(mesh, "node1"):
        faults.wipe_job(mesh, "node1", "rough")
    for host in mesh.lab.hosts:
        job = mesh.await_job("succeeded", host.name, seconds=240)

    causes = [
        "node2: rank 1 was killed by signal 9",
        "node3: silent for 10 s",
        "node1: silent for 10 s",
    ]
    for restart, cause in zip(job["restarts"], causes, strict=True):
        assert restart["cause"].startswith(cause)
        assert restart["members"] == ["node1", "node2", "node3"]
    resumed = [int(step) for step in re.findall(r"resumed from step (\d+)", mesh.log("node1", "rough"))]
    assert len(resumed) == 3
    assert resumed == sorted(set(resumed))
    assert re.search(r"Restart at 20.* UTC, for attempt 3 on node1, node2, node3", mesh.cli("status").stdout)
    mesh.cli("fetch")
    fetched = next(mesh.result("node2", "logs", "rough").glob("*/output-*.log")).read_text()
    assert "for attempt 4 on node1, node2, node3. Cause: node1: silent for 10 s" in fetched

    mesh.play("train", **GPT, job_name="smooth")
    assert weights(mesh, "rough") == weights(mesh, "smooth")


def test_an_elastic_job_loses_and_gains_hosts_but_sits_out_a_short_outage(fleet):
    hub = f"[coordinator]\nnode3 ansible_host={fleet.lab.host('node3').address}"
    job = {**steady("elastic"), "job_min_nodes": 1, "job_wait": False}

    def attempt():
        record = fleet.job("node3")
        return record["attempt"], record["state"]

    fleet.use("node2", extra=hub)
    fleet.play("site", **job)
    fleet.use("node1", "node2", extra=hub)
    assert "node1 will join it" in fleet.play("site", **job).stdout
    grown = await_attempt(fleet, 2, on=["node1", "node2"], leader="node3")
    assert (grown["restarts"][0]["members"], grown["restarts_left"]) == (["node1", "node2"], 3)
    assert_job_advances(fleet)

    with faults.silenced(fleet, "node2"):
        holds_for(lambda: attempt() == (2, "running"), "the attempt", 10)
    assert_job_advances(fleet)
    # A slow step on a saturated link, for longer than job_peer_timeout.
    with fleet.lab.host("node2").shaped(Link(mbit=5)), faults.paused_workers(fleet, "node2", "steady.py"):
        assert fleet.ask(
            "node2", "bandwidth", address=fleet.members("node2")["node3"]["address"], seconds=10
        )["in"]
    assert_job_advances(fleet)
    assert attempt() == (2, "running")

    with faults.silenced(fleet, "node1"):
        shrunk = await_attempt(fleet, 3, on=["node2"], leader="node3")
        assert shrunk["restarts"][-1]["cause"].startswith("node1: silent for 20 s")
        # Rank 0 is cut off, not dead. It must not be training.
        assert "steady.py" not in fleet.node("node1", "cat /proc/[0-9]*/cmdline", check=False).stdout
        assert_job_advances(fleet, "node2")
    await_attempt(fleet, 4, on=["node1", "node2"], leader="node3")

    fleet.lab.host("node3").reboot()
    assert await_attempt(fleet, 5, on=["node1", "node2"], leader="node3")["restarts_left"] == 1
    assert_job_advances(fleet)
    release(fleet, "node1", "node2", "node3")


def test_an_elastic_job_outlives_its_leader_and_takes_it_back(fleet):
    job = {**steady("headless"), "job_min_nodes": 2, "job_peer_timeout": 8, "job_wait": False}
    fleet.play("site", **job)
    await_attempt(fleet, 1, leader="node2")

    with faults.powered_off(fleet, "node1"):
        without = await_attempt(fleet, 2, on=["node2", "node3"], leader="node2")
        assert_job_advances(fleet, "node2")
        status = json.loads(fleet.cli("status", "--json", ok=None).stdout)["job"]
        attached = fleet.cli("train", **job, ok=None).text
    await_attempt(fleet, 3, on=["node1", "node2", "node3"], leader="node2")
    assert_job_advances(fleet)
    release(fleet, "node1", "node2", "node3")

    assert without["restarts"][0]["cause"].startswith("node1: silent for 8 s")
    assert (status["state"], status["leader"] != "node1") == ("running", True)
    assert "attaching" in attached
    assert fleet.job("node1")["leader"] == status["leader"]


def await_snapshots(fleet, job, count):
    def snapshots():
        return fleet.log("node1", job).count("every node holds")

    before = snapshots()
    wait_for(lambda: snapshots() >= before + count, "snapshots")


def starts(fleet, host, job):
    return [int(step) for step in re.findall(r"starts at step (\d+)", fleet.log(host, job))]


@pytest.mark.journey
def test_a_script_that_saves_on_rank_0_resumes_after_that_disk_is_wiped(mesh):
    job = {
        "job_name": "plain",
        "job_src": str(JOBS),
        "job_script": "saves_on_rank_0.py",
        "job_checkpoint_dir": "out",
        "job_wait": False,
    }
    mesh.play("train", **job, job_resume_args="--resume", job_max_restarts=1)
    await_snapshots(mesh, "plain", 2)
    with faults.killed_container(mesh, "node1"):
        faults.wipe_job(mesh, "node1", "plain")
    for host in ("node1", "node2", "node3"):
        wait_for(lambda host=host: len(starts(mesh, host, "plain")) == 2, "the second attempt")
        first, second = starts(mesh, host, "plain")
        assert (first, second >= 2) == (0, True)
    state = json.loads(
        mesh.lab.host("node3").run(f"cat {STATE}/data/jobs/plain@*/snapshots/state.json").stdout
    )
    assert len(state["snapshots"]) == 2

    mesh.play("stop")
    relaunched = " ".join(mesh.play("train", **job, job_rerun=True).stderr.split())
    assert "/job/src/out holds a checkpoint, and job_resume_args is not set" in relaunched
    mesh.play("stop")


def test_sharded_checkpoints_resume_without_the_host_that_wrote_a_shard(mesh):
    mesh.play(
        "train",
        job_name="sharded",
        job_src=str(JOBS),
        job_script="saves_shards.py",
        job_checkpoint_dir="/job/output/shards",
        job_min_nodes=2,
        job_peer_timeout=8,
        job_wait=False,
    )
    await_snapshots(mesh, "sharded", 1)
    with faults.killed_container(mesh, "node3"):
        await_attempt(mesh, 2, on=["node1", "node2"])
        wait_for(
            lambda: re.search("rank 1 of 2 starts at step [1-9]", mesh.log("node2", "sharded")), "a resume"
        )
        mesh.play("stop")
    mesh.await_job("stopped", "node3")
