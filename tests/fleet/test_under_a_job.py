"""No run may harm a running job."""

from .checks import assert_job_advances, identities, peers, release, steady
from .harness import STATE


def test_a_job_trains_on_through_growth_rotation_and_refused_changes(fleet):
    fleet.use("node1", "node3")
    fleet.play("site", **steady("long"), job_wait=False)
    assert_job_advances(fleet)
    launch, before = fleet.job()["launch"], identities(fleet, "node1")

    fleet.use("node1", "node2", "node3")
    assert "attaching" in fleet.play("site", **steady("long"), job_wait=False).stdout
    grown = identities(fleet, "node1")
    assert grown == before | {"node2": ("10.100.10.3", grown["node2"][1])}
    assert_job_advances(fleet)

    fleet.lab.host("node2").stop()
    try:
        assert "node2: not reachable" in fleet.play("rotate_keys", ok=False).stdout
        assert fleet.lab.host("node1").run(f"test -e {STATE}/mesh/next.key", check=False).returncode
    finally:
        fleet.lab.host("node2").start()
    fleet.cli("rotate-keys")
    rotated = identities(fleet, "node1")
    for name, (address, key) in rotated.items():
        assert address == grown[name][0]
        assert key != grown[name][1]
        assert fleet.node(name, "wg show wg0 public-key").stdout.strip() == key
        assert peers(fleet, name) == {
            key: address for other, (address, key) in rotated.items() if other != name
        }
    assert_job_advances(fleet)

    refusals = {
        "needs a new container": fleet.play("provision", "--limit=node1", node_shm_size="1g", ok=False),
        "mesh_port would end the running job": fleet.play("provision", mesh_port=51999, ok=False),
        "mesh_remove would end the running job": fleet.play("provision", mesh_remove="node3", ok=False),
        "runs the job 'long'": fleet.play("teardown", mesh_teardown=True, ok=False),
    }
    for reason, outcome in refusals.items():
        assert reason in outcome.stdout
    assert_job_advances(fleet)
    assert fleet.job()["launch"] == launch
    release(fleet, "node1", "node3")

    script = "import os, time; print('I am rank', os.environ['RANK']); time.sleep(900)"
    fleet.play(
        "train", job_name="next", job_src=fleet.code(rank=script), job_script="rank.py", job_wait=False
    )
    fleet.play("provision", "--limit=node1", node_shm_size="1g", node_recreate=True)
    assert fleet.inspect("node1")["HostConfig"]["ShmSize"] == 1 << 30
    assert fleet.await_job("failed", "node3")["detail"] == "node1: the node was restarted while the job ran"
    logs = fleet.cli("logs").stdout
    assert fleet.inspect("node1")["RestartCount"] == 0
    for rank, host in enumerate(("node1", "node2", "node3")):
        assert f"[{host} rank{rank}] I am rank {rank}" in logs
