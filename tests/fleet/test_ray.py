"""The Ray example, on a real Ray."""

import json
import secrets
from urllib.request import Request

from wiretrain_lab import Site

from ..waiting import wait_for
from .harness import ROOT
from .test_newcomer import fetched, free_port


def test_ray_runs_tasks_and_trains_across_a_nat_and_shows_its_dashboard(fleet):
    for host in fleet.lab.hosts:
        folder = host.add_packages("ray[default,train]")
    small, token = "--num-cpus=1 --object-store-memory=100000000", secrets.token_hex(32)
    variables = {
        "node_volumes": [f"{folder}:{folder}:ro"],
        "job_env": {"PYTHONPATH": folder, "RAY_START_FLAGS": small},
        "job_secrets": {"RAY_AUTH_TOKEN": token},
        "job_src": str(ROOT / "examples/ray"),
    }
    with fleet.lab.wired(home=Site("node3")) as net:
        fleet.use("node1", "node2", "node3", net=net)
        fleet.cli("run", "--detach", "--command", "sh cluster.sh python3 main.py --stay=45", **variables)

        def has_trained():
            assert not fleet.job()["ended_at"], fleet.log(fleet.job()["failure"]["host"])[-4000:]
            return "Ray Train has finished" in fleet.log("node1")

        port = free_port()
        with fleet.background(fleet.cli_command("forward", "node1", f"{port}:8265")):
            wait_for(has_trained, "Ray Train", 600)
            request = Request(
                f"http://127.0.0.1:{port}/api/v0/nodes", headers={"Authorization": f"Bearer {token}"}
            )
            nodes = json.loads(wait_for(lambda: fetched(request), "the dashboard"))
        fleet.await_job("succeeded", seconds=180)

    log = fleet.log("node1")
    assert "tasks ran on node1 node2 node3" in log
    assert "in a world of 3: loss 0.0000" in log
    addresses = {node["node_ip"] for node in nodes["data"]["result"]["result"]}
    assert addresses == {member["address"] for member in fleet.members("node1").values()}
