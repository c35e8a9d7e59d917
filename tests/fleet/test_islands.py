"""job_islands from the command line."""

import json
import shutil
from contextlib import ExitStack

import torch

from ..system.pair import PROGRAMS
from ..waiting import wait_for
from . import faults

GPT = ["--steps=1500", "--width=32", "--layers=1", "--eval-interval=500", "--log-interval=100"]


def await_round(fleet, leader, host, after=0):
    """Until `leader` has committed this island's work in a later round."""

    def later():
        number = fleet.ask(leader)["job"].get("islands", {}).get(host, {}).get("last_round")
        return number and number > after and number

    return wait_for(later, f"a round of {host} under {leader}", 180)


def test_the_example_outlives_a_lost_host_and_has_one_result(fleet):
    job = {"job_islands": True, "job_args": GPT, "job_checkpoint_dir": "/job/output/checkpoints"}
    fleet.play("site", **job, job_wait=False, job_peer_timeout=5)
    await_round(fleet, "node1", "node3")
    wait_for(lambda: "every node holds" in fleet.log("node3"), "node3's first save")
    with ExitStack() as paused:
        with faults.killed_container(fleet, "node3"):
            lost_in = await_round(fleet, "node1", "node3")
            await_round(fleet, "node1", "node2", after=lost_in + 2)
            for host in ("node1", "node2"):  # Or on a busy machine they might finish before node3 is back.
                paused.enter_context(faults.paused_workers(fleet, host, "gpt_islands"))
        wait_for(lambda: "resumed from step" in fleet.log("node3"), "node3's return", 180)
    assert "Last round" in fleet.cli("status").stdout
    summary = fleet.cli("train", **job, job_peer_timeout=5).text

    record = json.loads(fleet.cli("status", "--json").stdout)["job"]
    assert [restart["members"] for restart in record["restarts"]] == [["node3"]]
    assert record["islands"]["node3"]["last_round"] > lost_in
    assert f"The job's result is that of {record['result']}" in summary
    assert torch.load(fleet.result(record["result"], "output/model.pt"))["step"] == 1500
    assert list((fleet.folder / "results/default/checkpoint").rglob("*1500*"))


def test_a_script_that_draws_by_rank_is_stopped_with_advice(mesh):
    outcome = mesh.cli(
        "train", job_name="same", job_islands=True, job_script="gpt.py", job_args=GPT, ok=False
    )

    assert "WIRETRAIN_ISLAND" in outcome.text


def test_the_others_finish_without_a_leader_that_is_cut_off_and_its_model_is_not_the_result(fleet):
    source = fleet.folder / "cut-off"
    source.mkdir()
    shutil.copy(PROGRAMS / "island.py", source)
    notify = "echo $WIRETRAIN_STATE >>/job/output/notified"
    job = {"job_name": "cut-off", "job_src": "cut-off", "job_script": "island.py", "job_notify": notify}
    job |= {"job_islands": True, "job_peer_timeout": 8, "job_checkpoint_dir": "/job/src/out"}
    fleet.play("site", **job, job_wait=False)
    await_round(fleet, "node1", "node3")

    with faults.silenced(fleet, "node1"):
        await_round(fleet, "node2", "node3", after=await_round(fleet, "node2", "node2"))
        fleet.node("node1", "touch /job/src/end")
        wait_for(lambda: "ends knowing" in fleet.log("node1", "cut-off"), "its script's end")
        alone = fleet.job("node1")
        during = json.loads(fleet.cli("status", "--json").stdout)["job"]
    fleet.node("node3", "touch /job/src/end")
    wait_for(lambda: fleet.job("node2")["ended_at"], "the end")
    summary = fleet.cli("train", **job).text

    assert (alone["ended_at"], alone["reason"]) == (None, "short_of_hosts")
    assert fleet.await_job("succeeded", "node1")["result"] == "node3"
    assert (during["state"], during["leader"], during["restarts"]) == ("running", "node2", [])
    assert "The job's result is that of node3" in summary
    assert fleet.result("node2", "output/notified", job="cut-off").read_text() == "succeeded\n"
    assert (fleet.folder / "results/cut-off/checkpoint/island").read_text() == "2"


def test_a_job_whose_leader_is_off_is_attached_to_and_takes_it_back(fleet):
    job = {"job_name": "off", "job_islands": True, "job_args": ["--steps=1000000", *GPT[1:]]}
    job |= {"job_peer_timeout": 8, "job_wait": False}
    fleet.play("site", **job)
    await_round(fleet, "node1", "node1")

    with faults.powered_off(fleet, "node1"):
        without = await_round(fleet, "node2", "node3", after=await_round(fleet, "node2", "node2"))
        attached = fleet.cli("train", **job, ok=None).text
    await_round(fleet, "node2", "node1", after=without)
    fleet.play("stop")

    assert "attaching" in attached
    records = [fleet.job(host) for host in ("node1", "node2", "node3")]
    assert {(record["leader"], record["state"]) for record in records} == {("node2", "stopped")}
    assert all(restart["members"] == ["node1"] for restart in records[1]["restarts"])
