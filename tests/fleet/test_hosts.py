"""The host role, with real sshd, sudo, Docker, apt, dnf, ufw and firewalld.

NVIDIA's driver and toolkit, the vendors' repositories, Rocky, macOS and Windows are stand-ins.
"""

import re
import socket
from functools import partial

from wiretrain_lab.waiting import in_parallel

from ..waiting import wait_for
from .standins import hosts, repositories

CONTROL_DEVICES = {"/dev/net/tun", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}
# What the roles could change: programs, settings, state and the packet filter.
FINGERPRINT = """
    find /etc /usr/bin /usr/sbin /usr/share/keyrings /var/lib/{apt/lists,wiretrain} /run/wiretrain* \
        -printf '%p %T@\\n' 2>/dev/null | sort
    nft --stateless list ruleset
"""


def fingerprints(*machines):
    return [host.run(FINGERPRINT).stdout for host in machines]


def devices(fleet, host):
    return {device["PathOnHost"] for device in fleet.inspect(host.name)["HostConfig"]["Devices"]}


def admits_strangers(fleet, host):
    """Whether a datagram to the mesh port gets in. A tunnel shows less: both of its ends dial out."""

    def count():
        rules = fleet.node(host.name, "iptables-nft-save --counters").stdout
        return int(re.search(r"^\[(\d+):.*--dport 51820", rules, re.M)[1])

    def arrives():
        with socket.socket(type=socket.SOCK_DGRAM) as stranger:
            stranger.sendto(b"hello", (host.address, 51820))
        return count() > before

    before = count()
    return wait_for(arrives, f"a datagram to reach the node on {host.name}", seconds=15)


def test_bare_debian_and_rocky_hosts_behind_firewalls_become_gpu_nodes(lab, fleet, disposable, vendors):
    debian, rocky = disposable("node1"), disposable("node2")
    repositories.for_hosts(lab)

    def prepare(host):
        host.reinstall()  # Earlier tests have installed wireguard-tools.
        hosts.install_driver(host)
        hosts.remove_docker(lab, host)
        if host == debian:
            hosts.enable_ufw(host)
            host.put(
                "/etc/apt/sources.list.d/gone.list", f"deb http://{lab.services.fqdn}/gone stable main\n"
            )
        else:
            hosts.enable_firewalld(lab, host)
            hosts.become_rocky(lab, host)
            host.put(
                "/etc/yum.repos.d/gone.repo", f"[gone]\ngpgcheck=0\nbaseurl=http://{lab.services.fqdn}/gone\n"
            )
        assert host.run("command -v docker dockerd wg", check=False).stdout == ""

    in_parallel(partial(prepare, host) for host in (debian, rocky))
    fleet.use("node1 node_gpus=all", "node2 node_gpus=2")

    before = fingerprints(debian, rocky)
    foreseen = fleet.play("provision", "--check", "--diff", **vendors)
    assert fingerprints(debian, rocky) == before
    for step in ("install wireguard-tools", "install the NVIDIA Container Toolkit", "install Docker"):
        assert foreseen.text.count(step) == 2
    assert "open the port in ufw" in foreseen.text
    assert "open the port in firewalld" in foreseen.text
    assert "restart Docker" not in foreseen.text

    assert "2 node(s) up" in fleet.play("provision", **vendors).text
    debian.run("dpkg --status wireguard-tools docker.io nvidia-container-toolkit")
    installed = rocky.run("dnf --disablerepo='*' list --installed").stdout
    assert {"wireguard-tools", "docker-ce", "nvidia-container-toolkit"} <= set(re.split(r"[.\s]", installed))

    assert [hosts.gpus_asked_of_hook(host) for host in (debian, rocky)] == ["all", "0,1"]
    assert devices(fleet, debian) == CONTROL_DEVICES | {"/dev/nvidia0", "/dev/nvidia1", "/dev/nvidia2"}
    assert devices(fleet, rocky) == CONTROL_DEVICES | {"/dev/nvidia0", "/dev/nvidia1"}

    assert re.search(r"51820/udp +ALLOW", debian.run("ufw status").stdout)
    assert rocky.run("firewall-cmd --permanent --list-ports").stdout.split() == ["51820/udp"]
    assert admits_strangers(fleet, debian)
    assert admits_strangers(fleet, rocky)

    # The lab's torch is a CPU build, as a user's may be by mistake.
    again = fleet.play("site", ok=False, **vendors)
    assert again.changed == {"node1": 0, "node2": 0}
    assert re.search(r"node1: torch \S+ finds 0 of its 3 GPUs", again.text)
    assert fleet.job() is None


def test_a_busy_engine_is_restarted_for_the_toolkit_only_when_allowed(lab, fleet, disposable, vendors):
    host = disposable("node1")
    hosts.install_driver(host)
    host.run(f"docker run --detach --init --restart=always --name=database {lab.node_image} sleep 600")
    fleet.use("node1 node_gpus=all")
    variables = {**vendors, "node_gpu_devices": [2, "GPU-stand-in-0"]}

    def started():
        return fleet.inspect("node1", "database")["State"]["StartedAt"]

    before, since, settings = fingerprints(host), started(), host.run("cat /etc/docker/daemon.json").stdout
    refused = fleet.play("provision", ok=False, **variables)
    assert "node1: Docker needs a restart to hand out GPUs, which would stop database" in refused.text
    assert (fingerprints(host), started()) == (before, since)

    fleet.play("provision", host_restart_docker=True, **variables)
    assert started() != since
    assert host.run("cat /etc/docker/daemon.json").stdout == settings
    assert hosts.gpus_asked_of_hook(host) == "GPU-stand-in-0,GPU-stand-in-2"
    assert devices(fleet, host) == CONTROL_DEVICES | {"/dev/nvidia0", "/dev/nvidia2"}

    # An engine that was still thought to miss the hook would be refused again.
    assert fleet.play("provision", **variables).changed == {"node1": 0}


def test_unfit_hosts_are_all_named_before_anything_changes(lab, fleet, disposable, vendors):
    crowded, outdated, rental = map(disposable, ("node1", "node2", "node3"))
    crowded.run(f"docker run --detach --init --name=vpn --publish=51820:53/udp {lab.node_image} sleep 600")
    crowded.run("docker network create --subnet=10.100.0.0/16 other")
    hosts.install_driver(outdated, "535.104.05")
    outdated.run("ip route add 10.100.10.128/25 dev eth0")
    outdated.run(
        "start-stop-daemon --start --background --exec /usr/sbin/dnsmasq -- -C /dev/null -R -p 51820"
    )
    hosts.install_driver(rental)
    hosts.become_rental(rental)
    foreign = {
        "mac": hosts.add_macos(outdated),
        "powershell": hosts.add_windows(
            outdated, "powershell", "The term '/bin/sh' is not recognized as the name"
        ),
        "cmd": hosts.add_windows(outdated, "cmd", "The system cannot find the path specified."),
    }
    aliases = [
        f"{name} ansible_host={outdated.address} mesh_endpoint={name}.lab.example {variables}"
        for name, variables in foreign.items()
    ]
    fleet.use("node1", "node2", "node3 node_runtime=docker", extra="\n".join(aliases))
    wait_for(lambda: outdated.run("ss --no-header -lu sport = 51820").stdout, "the port to be taken")

    before = fingerprints(crowded, outdated, rental)
    refused = fleet.play("site", ok=False, node_gpus="all", node_image="stand-in:2-cuda13.0", **vendors)
    assert fingerprints(crowded, outdated, rental) == before
    expected = [
        "node1: no GPU: nvidia-smi is not installed",
        "node1: mesh_port 51820 is taken by the container vpn",
        "node1: mesh_subnet 10.100.10.0/24 overlaps its route to 10.100.0.0/16 on br-",
        "node2: its NVIDIA driver is 535.104.05, and node_image needs 580 or later",
        "node2: mesh_port 51820 is taken by another program",
        "node2: mesh_subnet 10.100.10.0/24 overlaps its route to 10.100.10.128/25 on eth0",
        "node3: this is itself a container",
        "mac: it runs macOS",
        "powershell, cmd: it runs Windows",
    ]
    assert [line for line in expected if line not in refused.text] == [], refused.text
