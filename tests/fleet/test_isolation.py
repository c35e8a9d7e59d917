"""What a node lets in and out while a job runs."""

import re
import shlex

import pytest

from ..waiting import wait_for
from .checks import assert_job_advances, reaches, release, steady

MARKER = "PLAINTEXT-MARKER"
STORE_PORT = 29400


def start_capture(host, name, prefix="", arguments="-i eth0"):
    host.run(
        f"timeout 120 {prefix} tcpdump -U -Z root -w /tmp/{name}.pcap {arguments} >/tmp/{name}.log 2>&1 & "
        f"echo $! >/tmp/{name}.pid"
    )
    wait_for(lambda: "listening" in host.run(f"cat /tmp/{name}.log").stdout, "tcpdump")


def packets(host, name, expression=""):
    return host.run(f"tcpdump -nr /tmp/{name}.pcap {shlex.quote(expression)}").stdout.splitlines()


def end_capture(host, name):
    host.run(f"pid=$(cat /tmp/{name}.pid); kill $pid; tail --pid=$pid -s 0.1 -f /dev/null")


@pytest.mark.journey
class TestWhileAJobRuns:
    @pytest.fixture(scope="class")
    @classmethod
    def running(cls, shared_mesh):
        """The captures cover the job from before its launch."""
        host = shared_mesh.lab.host("node1")
        start_capture(host, "outside")
        start_capture(
            host, "inside", f"nsenter -n -t {shared_mesh.inspect('node1')['State']['Pid']}", "-i wg0"
        )
        shared_mesh.play("train", **steady("isolation"), job_wait=False)
        assert_job_advances(shared_mesh)
        end_capture(host, "outside")
        end_capture(host, "inside")
        yield shared_mesh
        release(shared_mesh, "node1", "node2", "node3")

    def test_only_ssh_and_wireguard_cross_between_hosts(self, running):
        host = running.lab.host("node1")
        assert len(packets(host, "outside", "udp port 51820")) > 100
        assert packets(host, "outside", "ip and not (tcp port 22 or udp port 51820)") == []
        assert host.run(f"grep -ac {MARKER} /tmp/outside.pcap", check=False).stdout == "0\n"
        assert int(host.run(f"grep -ac {MARKER} /tmp/inside.pcap").stdout) > 0

    def test_the_container_has_one_capability_and_one_port(self, running):
        config = running.inspect("node2")["HostConfig"]
        assert [name.removeprefix("CAP_") for name in config["CapAdd"]] == ["NET_ADMIN"]
        assert list(config["PortBindings"]) == ["51820/udp"]
        assert not config["Privileged"]
        assert config["ShmSize"] >= 1 << 29
        assert (
            running.lab.host("node2")
            .run(f"docker network inspect -f '{{{{.Driver}}}}' {config['NetworkMode']}")
            .stdout
            == "bridge\n"
        )

    def test_a_neighbour_container_cannot_reach_the_store(self, running):
        eth0 = running.inspect("node1")["NetworkSettings"]["Networks"]["wiretrain"]["IPAddress"]
        connect = f"import socket; socket.create_connection(('{eth0}', {STORE_PORT}), 2)"
        neighbour = f'docker run --rm --network wiretrain {running.lab.node_image} python3 -c "{connect}"'
        assert "timed out" in running.lab.host("node1").run(neighbour, check=False).stderr
        assert reaches(running, "node1", eth0, port=STORE_PORT, source_port=0)  # It does listen there.
        assert reaches(running, "node2", "10.100.10.1", port=STORE_PORT, source_port=0)

    def test_a_worker_has_a_name_and_a_home_and_no_power(self, running):
        host = running.lab.host("node2")
        pid = host.run("pgrep --oldest -f 'python3 -u steady.py$'").stdout.strip()
        status = host.run(f"cat /proc/{pid}/status").stdout
        uid = re.search(r"Uid:\s+(\d+)", status)[1]
        assert uid == host.run(f"id -u {running.ssh_user}").stdout.strip()
        assert re.search(r"CapEff:\s+0+\n", status)
        assert re.search(r"NoNewPrivs:\s+1", status)

        said = running.cli("exec", "node2", "--", "sh", "-c", "whoami; touch ~/mine; pwd -P").stdout.split()
        assert said == [f"wiretrain{uid}", "/job/src"]
        for attempt in (
            "cat /wiretrain/mesh/private.key",
            "cat /wiretrain/control/secrets.json",
            "wg show wg0 private-key",
            "wg set wg0 listen-port 1",
            "ip link set wg0 down",
            "iptables -F",
        ):
            refusal = running.node("node2", attempt, user=uid, check=False)
            assert refusal.returncode
            assert re.search("denied|not permitted", refusal.stderr), attempt
        assert reaches(running, "node2", "10.100.10.1")
        assert not reaches(running, "node2", "10.100.10.1", user=uid)
        assert not reaches(running, "node2", "10.100.10.1", user=uid, source_port=0)

    def test_a_worker_can_connect_outward(self, running, tmp_path):
        (tmp_path / "dataset").write_text("rows")
        url = running.lab.services.publish(tmp_path / "dataset", "dataset")
        download = (
            f"import urllib.request; print(urllib.request.urlopen('{url}', timeout=10).read().decode())"
        )
        assert running.node("node3", f'python3 -c "{download}"', user="1000").stdout == "rows\n"

    def test_nothing_leaves_in_the_clear_while_the_tunnel_is_down(self, running):
        host = running.lab.host("node3")
        bridge = "br-" + host.run("docker network inspect -f '{{.Id}}' wiretrain").stdout[:12]
        supervisor = host.run("pgrep -f '^[^ ]*python3 .*supervisor.pyz supervise'").stdout.strip()
        start_capture(host, "down", arguments=f"-i {bridge}")
        host.run(f"kill -STOP {supervisor}")  # Or it would repair the tunnel at once.
        try:
            running.node("node3", "ip link set wg0 down")
            assert "eth0" in running.node("node3", "ip route get 10.100.10.1").stdout
            assert not reaches(running, "node3", "10.100.10.1", port=STORE_PORT, source_port=0)
            assert reaches(running, "node3", running.lab.services.address, port=80, source_port=0)
            wait_for(lambda: packets(host, "down", "tcp port 80"), "the capture to show the control")
        finally:
            host.run(f"kill -CONT {supervisor}")
            end_capture(host, "down")
        assert packets(host, "down", "net 10.100.10.0/24") == []
        assert_job_advances(running)
