"""job_islands from the command line."""

import json

import torch

from ..waiting import wait_for
from . import faults

GPT = ["--steps=1500", "--width=32", "--layers=1", "--eval-interval=500", "--log-interval=100"]


def test_the_example_outlives_a_lost_host_and_has_one_result(fleet):
    job = {"job_islands": True, "job_args": GPT, "job_checkpoint_dir": "/job/output/checkpoints"}
    fleet.play("site", **job, job_wait=False, job_peer_timeout=5)

    def last_round(host):
        return fleet.ask("node1")["job"]["islands"][host]["last_round"] or 0

    wait_for(lambda: last_round("node3"), "a round")
    with faults.killed_container(fleet, "node3"):
        lost_in = last_round("node3")
        wait_for(lambda: last_round("node2") > lost_in + 2, "rounds without it")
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
