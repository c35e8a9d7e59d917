"""Reruns on a fleet that is partly done, partly down or has drifted."""

import json
import re
from contextlib import ExitStack

from ..waiting import wait_for
from .checks import identities, peers, reaches
from .harness import STATE

HOSTS = ["node1", "node2", "node3"]
FINGERPRINT = (
    "find /var/lib/wiretrain -type f ! -name lock -exec sha256sum {} + | sort;"
    "docker ps -aq; docker images -q; docker network ls -q; dpkg-query -W | sha256sum"
)


def predict_and_apply(fleet, **variables):
    """Run with --check, which must change nothing, and then for real."""
    before = [host.run(FINGERPRINT, check=False).stdout for host in fleet.lab.hosts]
    predicted = fleet.play("provision", "--check", "--diff", **variables)
    assert [host.run(FINGERPRINT, check=False).stdout for host in fleet.lab.hosts] == before
    applied = fleet.play("provision", "--diff", **variables)

    def changes(outcome):
        # In check mode, one task stands for all of the host role's.
        return {(re.sub(r"(fleet\.host) : .*", r"\1", task), host) for task, host in outcome.changed_tasks}

    assert changes(predicted) == changes(applied)
    return predicted


def test_check_mode_predicts_a_first_run_and_the_repair_of_drift(fleet):
    node1, node2, node3 = fleet.lab.hosts
    node3.reinstall()
    assert "would be launched" in fleet.play("site", "--check").stdout
    fresh = predict_and_apply(fleet)
    assert "+Address = 10.100.10.3/24" in fresh.stdout
    assert "install wireguard-tools" in fresh.stdout
    before = identities(fleet, "node1")

    # In a node, the supervisor repairs by itself.
    fleet.node(
        "node1",
        f"wg set wg0 peer {before['node2'][1]} remove; ip address flush wg0; ip address add 10.100.10.9/24 "
        "dev wg0",
    )
    wait_for(lambda: reaches(fleet, "node2", "10.100.10.1"), "the supervisor to repair wg0")
    assert "10.100.10.9" not in fleet.node("node1", "ip address show wg0").stdout

    node1.run(f"sed -i '/^.Peer/,+4d; s|10.100.10.1/|10.100.10.7/|' {STATE}/mesh/wg0.conf")
    node2.run("docker rm -f wiretrain")
    image = fleet.inspect("node3")["Config"]["Image"]
    node3.run(
        "docker rm -f wiretrain; docker run -d --name wiretrain -l wiretrain.mesh --cap-add NET_ADMIN "
        f"--cap-add SYS_PTRACE {image} sleep 900"
    )
    drifted = predict_and_apply(fleet)
    assert drifted.changed == dict.fromkeys(HOSTS, 1)
    assert "SYS_PTRACE" in drifted.stdout
    assert len(fleet.inspect("node3")["HostConfig"]["CapAdd"]) == 1
    assert identities(fleet, "node1") == before
    assert fleet.play("provision", "--check").changed == dict.fromkeys(HOSTS, 0)


def test_limit_batches_and_an_unreachable_host_keep_every_other_peer(fleet):
    fleet.use("node1")
    fleet.play("provision")

    # Neither newcomer has a table, and node1 hears of neither.
    fleet.use("node2", "node1")
    limited = fleet.play("provision", "--limit=node2").text
    assert "node1: pending (outside --limit)" in limited
    assert "Pending links: node2 <-> node1." in limited
    fleet.use("node3", "node2", "node1")
    fleet.play("provision", "--limit=node3")
    assert list(fleet.members("node1")) == ["node1"]
    first = identities(fleet, "node3")
    assert {name: address[-1] for name, (address, _) in first.items()} == {
        "node1": "1",
        "node2": "2",
        "node3": "3",
    }

    batched = fleet.play("provision", mesh_batch=2).stdout
    assert batched.count("PLAY [Start the nodes]") == 2
    assert "3 link(s) carry bulk TCP" in batched
    assert fleet.play("provision", "--limit=node2").changed == {"node2": 0}

    fleet.lab.host("node3").stop()  # It comes first in the inventory, so it also is the leader.
    try:
        partial = fleet.play("site", mesh_mtu=1400, ok=False)
        assert "node3: pending (unreachable)" in partial.text
        assert "1 link(s) carry bulk TCP" in partial.stdout
        assert "node3: the job needs it" in partial.stdout
        assert fleet.job() is None
        for host in ("node1", "node2"):
            assert identities(fleet, host) == first
            assert peers(fleet, host)[first["node3"][1]] == "10.100.10.3"
            assert "mtu 1400" in fleet.node(host, "ip link show wg0").stdout
        assert fleet.play("provision", "--limit=node1", mesh_mtu=1400).changed == {"node1": 0}
        nodes = json.loads(fleet.cli("status", "--json").stdout)["nodes"]
        assert [(node["reachable"], node["address"][-1]) for node in nodes] == [
            (False, "3"),
            (True, "2"),
            (True, "1"),
        ]
    finally:
        fleet.lab.host("node3").start()
    wait_for(lambda: reaches(fleet, "node1", "10.100.10.3"), "the tunnel to come back with no controller")


def test_a_host_is_reinstalled_left_out_and_revoked(fleet):
    fleet.play("provision")
    before = identities(fleet, "node1")
    fleet.lab.host("node2").reinstall()
    fleet.play("provision")
    after = identities(fleet, "node1")
    assert after == before | {"node2": ("10.100.10.2", after["node2"][1])}
    assert peers(fleet, "node1") == {after["node2"][1]: "10.100.10.2", after["node3"][1]: "10.100.10.3"}
    assert after["node2"] != before["node2"]

    fleet.use("node1", "node2")
    absent = fleet.play("site", job_src=fleet.code(idle=""), job_script="idle.py")
    assert "node3: a member that is not in the inventory" in absent.stderr
    assert identities(fleet, "node1") == after
    assert reaches(fleet, "node3", "10.100.10.1")
    assert fleet.job("node3") is None

    fleet.play("provision", mesh_remove="node3")
    for host, address in (("node1", "10.100.10.1"), ("node2", "10.100.10.2")):
        assert after["node3"][1] not in peers(fleet, host)
        assert not reaches(fleet, "node3", address)
    fleet.use(*HOSTS)  # As on a colleague's laptop.
    assert "node3: its key was revoked" in fleet.play("provision", ok=False).stdout


def test_two_controllers_and_two_names_corrupt_nothing(fleet):
    twin = f"twin ansible_host={fleet.lab.host('node1').address} mesh_port=51821"
    fleet.use("node1", "node2", extra=twin)
    assert "node1, twin: these are one machine" in fleet.play("provision", ok=False).stdout
    assert fleet.stored("node1", "mesh/members.json") is None

    job = {"job_src": fleet.code(idle=""), "job_script": "idle.py"}
    fleet.use("node1", "node2")
    with ExitStack() as stack:
        runs = [
            stack.enter_context(fleet.background(fleet.playbook_command("site", **job, mesh_mtu=mtu)))
            for mtu in (1400, 1380)
        ]
        for process, log in runs:
            assert process.wait(240) == 0 or re.search(
                "another run|meanwhile|is not set up", log.read_text()
            ), log.read_text()
    keys = [
        fleet.lab.host(host).run(f"wg pubkey < {STATE}/mesh/private.key").stdout.strip()
        for host in ("node1", "node2")
    ]
    fleet.play("site", **job)
    assert (
        fleet.stored("node1", "mesh/members.json")["table"]
        == fleet.stored("node2", "mesh/members.json")["table"]
    )
    assert [key for _, key in identities(fleet, "node1").values()] == keys
    assert fleet.job()["state"] == "succeeded"


def test_two_meshes_share_hosts_and_teardown_takes_only_one(fleet):
    # Through an alias and a jump host, under a name that DNS would not take.
    node1, node2 = fleet.lab.host("node1"), fleet.lab.host("node2")
    credentials = fleet.lab.credentials
    (fleet.folder / "ssh_config").write_text(
        f"Host inner\n HostName {node2.address}\n ProxyJump {node1.address}\n"
        f"Host *\n User {fleet.ssh_user}\n IdentityFile {credentials.private_key}\n UserKnownHostsFile "
        f"{credentials.known_hosts}\n"
    )
    fleet.use("node1", extra="GPU_Böx+2 ansible_host=inner ansible_ssh_common_args='-F ssh_config'")
    other = {"mesh_name": "other", "mesh_port": 51821, "mesh_subnet": "10.100.11.0/24"}
    job = {
        "job_src": fleet.code(save="open('/job/output/model', 'w').write('weights')"),
        "job_script": "save.py",
    }
    fleet.play("site", **job)
    assert fleet.result("GPU_Böx+2", "output/model").read_text() == "weights"
    assert fleet.members("node1")["GPU_Böx+2"]["endpoint"] == f"{node2.address}:51820"
    assert "taken by the container wiretrain" in fleet.play("provision", mesh_name="other", ok=False).stdout
    fleet.play("provision", **other)
    container = fleet.inspect("node1", "other")["Id"]

    assert "Nothing was removed" in fleet.play("teardown", ok=False).stdout
    assert (
        "Remove the containers and keys of node1"
        in fleet.run(fleet.cli_command("down"), stdin="n\n", ok=False).stderr
    )
    assert fleet.inspect("node1")["State"]["Running"]
    fleet.play("teardown", mesh_teardown=True)
    for host in (node1, node2):
        assert host.run("docker ps -a --format '{{.Names}}'").stdout == "other\n"
        assert host.run(f"find {STATE} -name '*.key'").stdout == ""
        assert host.run(f"cat {STATE}/data/jobs/default@*/output/model").stdout == "weights"
    fleet.cli("fetch", job_results_dir="later")
    assert (fleet.folder / "later/default/node1/output/model").read_text() == "weights"

    node1.run(f"touch {STATE}/data/output/late")
    assert "output/late" in fleet.run(fleet.cli_command("down", "--purge"), stdin="n\n", ok=False).stderr
    assert "output/late" in fleet.cli("down", "--yes", "--purge").stdout
    assert node1.run(f"test -e {STATE}/data", check=False).returncode
    assert fleet.play("provision", **other).changed == {"node1": 0, "GPU_Böx+2": 0}
    assert fleet.inspect("node1", "other")["Id"] == container
