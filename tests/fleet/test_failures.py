"""A job or a link that fails is named, with its cause."""

import json

import pytest

from .checks import assert_job_advances, dropping, steady

CRASH = """
    import torch, torch.distributed as dist

    def load_batch():
        raise ValueError("the batch is cursed")

    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 2:
        load_batch()
    dist.all_reduce(torch.ones(1))
"""


@pytest.mark.journey
def test_a_bug_uses_up_the_restarts_and_its_rank_is_named_with_the_traceback(mesh):
    outcome = mesh.play(
        "train",
        job_name="crash",
        job_src=mesh.code(crash=CRASH),
        job_script="crash.py",
        job_max_restarts=1,
        ok=False,
    )
    assert (mesh.job()["attempt"], mesh.job()["restarts_left"]) == (2, 0)
    error = outcome.stdout.partition("Sum up")[2]
    assert "node3: rank 2 exited with status 1" in error
    assert "in load_batch" in error
    assert "ValueError: the batch is cursed" in error
    assert "Connection closed" not in error
    assert "cursed" in next(mesh.result("node3", "logs", "crash").glob("*/output-*.log")).read_text()
    assert {mesh.job(host)["state"] for host in ("node1", "node2", "node3")} == {"failed"}


def test_a_node_that_never_joins_is_named(mesh):
    """Its link carries the probe, but not the rendezvous."""
    rule = "OUTPUT -p tcp --dport 29400 -j DROP"
    mesh.node("node2", f"iptables -I {rule}")
    try:
        outcome = mesh.cli("train", job_name="absent", job_script="minimal.py", job_join_timeout=50, ok=False)
    finally:
        mesh.node("node2", f"iptables -D {rule}")
    assert "failed. node2: never joined" in outcome.stderr


def test_a_lost_node_ends_the_job_on_the_others(mesh):
    mesh.play("train", **steady("lost"), job_wait=False, job_peer_timeout=8)
    assert_job_advances(mesh)
    mesh.lab.host("node3").run("docker kill wiretrain")
    for host in ("node1", "node2"):
        assert mesh.await_job("failed", host)["detail"].startswith("node3: silent for 8 s")
    status = json.loads(mesh.cli("status", "--json").stdout)
    assert status["job"]["state"] == "failed"
    assert [node["running"] for node in status["nodes"]] == [True, True, False]
    mesh.lab.host("node3").run("docker start wiretrain")
    assert mesh.await_job("failed", "node3")["failure"]["host"] == "node3"


def test_a_blocked_port_and_a_narrow_path_are_named(fleet):
    fleet.use("node1", "node2")
    host = fleet.lab.host("node2")

    def provision_with(match):
        with dropping(host, match):
            return fleet.play("provision", mesh_link_timeout=8, mesh_mtu=1420, ok=False).stdout

    blocked = provision_with("")
    assert f"node1: no WireGuard handshake with node2 at {host.address}:51820" in blocked
    assert "Allow inbound UDP 51820 on node2" in blocked
    assert "small packets reach node2, but a bulk transfer does not" in provision_with(
        "-m length --length 1300:65535"
    )
