"""The lab is sealed, and its hosts and services behave like real ones.

The sealing is shown by reading routes and settings. No test sends a packet towards the outside.
"""

import json
import re
import shlex
import subprocess
from ipaddress import ip_address, ip_network

import pytest

from wiretrain_lab import Lab

EMBEDDED_RESOLVER = "127.0.0.11"


def nameservers(resolv_conf):
    return re.findall(r"^nameserver (\S+)", resolv_conf, re.MULTILINE)


def in_container(lab, host, command, network="bridge"):
    return host.run(
        f"docker run --rm --network={network} {lab.node_image} sh -c {shlex.quote(command)}"
    ).stdout


def ssh(lab, host, command):
    options = [
        "BatchMode=yes",
        "StrictHostKeyChecking=yes",
        f'UserKnownHostsFile="{lab.credentials.known_hosts}"',
    ]
    login = ["ssh", "-F", "none", "-i", lab.credentials.private_key, *(f"-o{option}" for option in options)]
    return subprocess.check_output([*login, f"lab@{host.address}", command], text=True, timeout=30)


@pytest.fixture
def user_network(lab):
    host = lab.hosts[0]
    host.run("docker network create lab-test")
    yield "lab-test"
    host.run("docker network rm lab-test")


@pytest.fixture(scope="module")
def spare_lab(tmp_path_factory):
    """A lab that tests may wreck, in a folder whose name needs quoting."""
    spare = Lab(tmp_path_factory.mktemp("spare lab"))
    spare.up(hosts=1)
    yield spare
    spare.down()


@pytest.mark.journey
def test_no_machine_has_a_route_out(lab):
    for machine in (lab.services, *lab.hosts):
        for family in ("-4", "-6"):
            routes = json.loads(machine.run(f"ip {family} -json route show table all").stdout)
            assert [route for route in routes if route["dst"] == "default" or "gateway" in route] == []


def test_every_machine_has_one_link_and_it_is_internal(lab):
    for machine in (lab.services, *lab.hosts):
        (network,) = json.loads(
            lab.engine.inspect("container", machine.container, "{{json .NetworkSettings.Networks}}")
        )
        assert lab.engine.inspect("network", network, "{{.Internal}}") == "true"


def test_every_machine_resolves_inside_the_lab(lab):
    resolver = lab.services.address
    for machine in (lab.services, *lab.hosts):
        assert nameservers(machine.run("cat /etc/resolv.conf").stdout) == [resolver]
        # The outer engine's own resolver still listens on each machine's loopback.
        assert lab.engine.inspect("container", machine.container, "{{.HostConfig.Dns}}") == f"[{resolver}]"


def test_nested_containers_resolve_inside_the_lab(lab, user_network):
    host, resolver = lab.hosts[0], lab.services.address
    assert nameservers(in_container(lab, host, "cat /etc/resolv.conf")) == [resolver]

    resolv_conf = in_container(lab, host, "cat /etc/resolv.conf", user_network)
    assert nameservers(resolv_conf) == [EMBEDDED_RESOLVER]
    assert f"ExtServers: [{resolver}]" in resolv_conf


def test_the_dns_server_has_no_upstream(lab):
    settings = lab.services.run("grep -v '^#' /etc/dnsmasq.conf").stdout.split()
    assert "no-resolv" in settings
    assert not [setting for setting in settings if setting.startswith(("server", "rev-server", "conf-"))]


def test_lab_names_resolve_and_others_are_denied(lab):
    script = """
import socket
print(socket.gethostbyname("node2.lab.example"))
try:
    socket.getaddrinfo("missing.lab.example", None)
except socket.gaierror as error:
    print(error.errno == socket.EAI_NONAME)
try:
    socket.getnameinfo(("10.100.99.99", 0), socket.NI_NAMEREQD)
except socket.gaierror as error:
    print(error.errno == socket.EAI_NONAME)
"""
    answers = lab.hosts[0].run("python3", input=script).stdout.split()
    # A resolver that is silent or refuses gives EAI_AGAIN instead.
    assert answers == [lab.host("node2").address, "True", "True"]


def test_no_machine_is_privileged(lab):
    for machine in (lab.services, *lab.hosts):
        assert lab.engine.inspect("container", machine.container, "{{.HostConfig.Privileged}}") == "false"


def test_hosts_have_identities_of_their_own(lab):
    for path in ("/etc/machine-id", "/etc/ssh/ssh_host_ed25519_key.pub"):
        assert len({host.run(f"cut -d' ' -f2 {path}").stdout for host in lab.hosts}) == len(lab.hosts)


def test_nested_containers_fetch_published_files(lab, user_network, tmp_path):
    (tmp_path / "note").write_text("from the controller")
    url = lab.services.publish(tmp_path / "note", "lab test/note")
    fetch = f"import urllib.request; print(urllib.request.urlopen('{url}').read().decode())"
    for network in ("bridge", user_network):
        assert in_container(lab, lab.hosts[0], f'python -c "{fetch}"', network) == "from the controller\n"


def test_the_registry_wants_its_password(spare_lab):
    host, services = spare_lab.hosts[0], spare_lab.services
    image = f"{services.registry}/tiny"
    host.run(f"tar -c /etc/hostname | docker import - {image}")
    assert "no basic auth credentials" in host.run(f"docker push {image}", check=False).stderr

    login = f"docker login --username {services.registry_user} --password-stdin {services.registry}"
    host.run(login, input=services.registry_password)
    host.run(f"docker push {image} && docker rmi {image} && docker pull {image}")


def test_labs_in_different_folders_share_no_subnet(lab, spare_lab):
    assert ip_address(spare_lab.services.address) not in ip_network(
        f"{lab.services.address}/24", strict=False
    )


def test_up_again_adds_hosts_and_keeps_the_others(spare_lab):
    spare_lab.hosts[0].put("/root/note", "kept")
    spare_lab.up(hosts=2)
    assert spare_lab.hosts[0].run("cat /root/note").stdout == "kept"
    assert re.findall(r"^node\d+", spare_lab.inventory.read_text(), re.MULTILINE) == ["node1", "node2"]


def test_a_reboot_brings_containers_back_and_no_route_out(spare_lab):
    host = spare_lab.hosts[0]
    host.run(
        f"docker run --detach --init --restart=unless-stopped --name=kept {spare_lab.node_image} sleep 600"
    )
    host.reboot()
    assert host.run("docker ps --format '{{.Names}}'").stdout == "kept\n"
    assert host.run("ip route show default").stdout == ""
    assert nameservers(host.run("cat /etc/resolv.conf").stdout) == [spare_lab.services.address]


def test_a_reinstalled_host_is_fresh_and_trusted(spare_lab):
    host = spare_lab.hosts[0]
    host.run("apt-get update && apt-get install --yes wireguard-tools")
    machine_id = host.run("cat /etc/machine-id").stdout
    host.reinstall()
    assert host.run("command -v wg", check=False).returncode == 1
    assert host.run("cat /etc/machine-id").stdout != machine_id
    assert ssh(spare_lab, host, "id -un; sudo id -un").split() == ["lab", "root"]
