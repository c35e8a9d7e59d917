"""Several jobs on one fleet, and its queue."""

import json
import re

import pytest

from ..waiting import wait_for
from . import faults
from .harness import STATE

WAITS = """
    import os, pathlib, time
    print("version one, with a secret of", len(os.environ.get("TOKEN", "")), "at", time.time())
    print("rank", os.environ["RANK"], "of", os.environ["WORLD_SIZE"])
    while not pathlib.Path(os.environ["WIRETRAIN_OUTPUT_DIR"], "release").exists():
        time.sleep(0.1)
"""
CONNECTS = "python3 -c 'import socket; socket.create_connection((\"10.100.10.1\", 29400), 2)'"


def status(fleet):
    return json.loads(fleet.cli("status", "--json").stdout)


def release(fleet, *hosts):
    for host in hosts:
        fleet.lab.host(host).run(f"touch {STATE}/data/output/release")


def await_named(fleet, name, state, host):
    return wait_for(
        lambda: (job := fleet.job(host)) and (job["name"], job["state"]) == (name, state) and job, name, 120
    )


@pytest.mark.journey
def test_jobs_run_side_by_side_and_a_queued_one_follows_by_itself(mesh):
    job = {"job_src": mesh.code(train=WAITS), "job_script": "train.py", "job_wait": False}
    mesh.cli("train", "--name=one", "--hosts=node1,node2", **job)
    mesh.cli("train", "--name=two", "--hosts=1", **job)
    refused = mesh.cli("train", "--name=three", "--hosts=2", **job, ok=False).text
    mesh.cli("train", "--name=three", "--hosts=2", "--queue", **job, job_secrets={"TOKEN": "12345678"})
    mesh.code(train="print('version two')")

    assert re.search(r"'one' \(launch \S+ by \S+\) is running on node1, node2", " ".join(refused.split()))
    document = status(mesh)
    assert [node["job"] for node in document["nodes"]] == ["one", "one", "two"]
    assert [each["name"] for each in document["queue"]] == ["three"]
    assert "--name" in mesh.cli("stop", ok=False).text
    reached = [
        mesh.node(host, CONNECTS, user="1000", check=False).returncode == 0 for host in ("node2", "node3")
    ]
    assert reached == [True, False]

    release(mesh, "node1", "node2")
    await_named(mesh, "three", "running", "node1")
    wait_for(lambda: "rank 1 of 2" in mesh.log("node2", "three"), "its workers")
    assert "version one, with a secret of 8" in mesh.log("node2", "three")
    mesh.cli("stop", "--name=three")
    assert (mesh.job("node3")["name"], mesh.job("node3")["state"]) == ("two", "running")
    release(mesh, "node3")
    await_named(mesh, "two", "succeeded", "node3")
    mesh.cli("fetch", "--name=two")
    assert mesh.result("node3", "output/release", "two").exists()


def test_the_queue_keeps_its_order_over_a_reboot_and_a_removal(fleet):
    job = {"job_src": fleet.code(train=WAITS, short="print('short')"), "job_wait": False, "job_queue": True}
    fleet.play("site", **job, job_name="first", job_script="train.py", job_hosts="node2")
    for name in ("second", "third", "fourth"):
        fleet.play("train", **job, job_name=name, job_script="short.py")
    fleet.cli("stop", "--name=third")
    with faults.powered_off(fleet, "node1"):
        assert status(fleet)["queue"][0]["name"] == "second"

    release(fleet, "node2")
    await_named(fleet, "fourth", "succeeded", "node1")

    history = json.loads(fleet.cli("jobs", "--json").stdout)["jobs"]
    assert [(each["name"], each["state"]) for each in sorted(history, key=lambda each: each["started"])] == [
        (name, "succeeded") for name in ("first", "second", "fourth")
    ]
    assert "short" in fleet.cli("logs", "--name=second").stdout
    fleet.cli("fetch", "--name=second")
    assert fleet.result("node3", "logs", "second").is_dir()


def test_a_run_waits_for_its_turn_and_then_follows_its_job(mesh):
    src = mesh.code(train=WAITS, short="print('short')")
    mesh.cli("train", "--name=ahead", job_src=src, job_script="train.py", job_wait=False)
    command = mesh.cli_command("train", "--name=behind", "--queue", job_src=src, job_script="short.py")

    with mesh.background(command) as (process, log):
        wait_for(lambda: status(mesh)["queue"], "the entry")
        release(mesh, "node1", "node2", "node3")
        assert process.wait(120) == 0, log.read_text()

    assert "short" in log.read_text()
    assert mesh.result("node1", "logs", "behind").is_dir()


def test_two_controllers_that_race_for_a_host_never_both_get_it(fleet):
    fleet.play("provision")
    job = {"job_src": fleet.code(train=WAITS), "job_script": "train.py", "job_wait": False}
    left = fleet.playbook_command("train", **job, job_name="left", job_hosts="node1,node3")
    right = fleet.playbook_command("train", **job, job_name="right", job_hosts="node2,node3")

    with fleet.background(left) as (one, _), fleet.background(right) as (other, _):
        assert sorted(process.wait(180) == 0 for process in (one, other)) == [False, True]

    def holders():
        return [node["job"] for node in status(fleet)["nodes"]]

    wait_for(lambda: holders() in (["left", None, "left"], [None, "right", "right"]), "the loser to let go")
