"""Sites, links and addresses behave like real ones, keep the seal, and are undone."""

import json
import re
import subprocess
import time
from contextlib import contextmanager

import pytest

from wiretrain_lab import LabError, Link, Site

from .harness import Fleet

# Tells each sender its address and port, until its input ends.
MIRROR = """
import select, socket, sys
sock = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
sock.bind(("::", int(sys.argv[1])))
print(flush=True)
while select.select([sock, sys.stdin], [], [], 60)[0] == [sock]:
    sender = sock.recvfrom(9000)[1]
    sock.sendto(f"{sender[0].removeprefix("::ffff:")} {sender[1]}".encode(), sender)
"""

ASK = """
import errno, socket, sys, time
address, (port, source, size, patience) = sys.argv[1], map(int, sys.argv[2:])
sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)
sock.setsockopt(socket.IPPROTO_IP, 10, 2)  # IP_MTU_DISCOVER: never fragment.
sock.settimeout(patience)
sock.bind(("", source))
sock.connect((address, port))
try:
    start = time.monotonic()
    sock.send(bytes(size - 28))
    print(sock.recv(100).decode(), time.monotonic() - start)
except OSError as error:
    print(errno.errorcode.get(error.errno, "silence"))
"""

SETTINGS = "ip -brief address; ip route; tc qdisc; cat /sys/class/net/eth0/mtu /etc/docker/daemon.json"


@contextmanager
def mirror(host, port=7000):
    command = f"python3 -c '{MIRROR}' {port}"
    with host.popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield


def ask(host, address, port=7000, *, source=0, size=100, patience=5):
    """The address and port that the mirror saw and the seconds it took, or else what went wrong."""
    return host.run(f"python3 - {address} {port} {source} {size} {patience}", input=ASK).stdout.split()


def slow_to_forget(host):
    """Stretch the second for which Linux keeps a neighbour against all but a gratuitous ARP."""
    setting = "sysctl net.ipv4.neigh.eth0.locktime"
    return host.changed(f"{setting}=60000", f"{setting}=100")


def routes(machine):
    listed = json.loads(machine.run("ip -json route").stdout)
    return {
        (route["dst"], route.get("gateway")) for route in listed if route["dev"].startswith(("eth", "lan"))
    }


def settings(host):
    # Other tests' containers come and go, with their bridges and cables.
    return [
        line for line in host.run(SETTINGS).stdout.splitlines() if not re.search("veth|br-|docker0", line)
    ]


@pytest.fixture(scope="class")
def restored(lab):
    before = [settings(host) for host in lab.hosts]
    yield
    assert [settings(host) for host in lab.hosts] == before
    assert "router" not in " ".join(lab.engine.containers(lab.services.place.label, "{{.Names}}"))


@pytest.fixture(scope="class")
def net(lab, restored):
    with (
        lab.wired(
            home=Site("node2", nat="preserving", udp_timeout=8),
            office=Site("node3", nat="random", forward={7999: ("node3", 7000)}, link=Link(mtu=1400)),
        ) as net,
        mirror(lab.host("node1")),
        mirror(lab.host("node3")),
    ):
        yield net


class TestTwoSites:
    def test_a_preserving_nat_keeps_a_port_that_a_stranger_tried_first(self, lab, net):
        public, wan = lab.host("node1"), net.routers["home"].address
        assert ask(public, wan, 4000, source=7001, patience=1) == ["silence"]
        with mirror(public, 7001):
            assert ask(lab.host("node2"), public.address, 7001, source=4000)[:2] == [wan, "4000"]

    def test_a_random_nat_changes_ports(self, lab, net):
        seen = [ask(lab.host("node3"), lab.host("node1").address, source=port) for port in (4000, 4001)]
        assert {answer[0] for answer in seen} == {net.routers["office"].address}
        assert [answer[1] for answer in seen] != ["4000", "4001"]

    def test_a_forwarded_port_works_only_from_outside(self, lab, net):
        wan = net.routers["office"].address
        assert ask(lab.host("node2"), wan, 7999)[0] == net.routers["home"].address
        assert ask(lab.host("node3"), wan, 7999, patience=1) == ["silence"]

    def test_mappings_expire_as_asked(self, net):
        timeouts = net.routers["home"].run("cat /proc/sys/net/netfilter/nf_conntrack_udp_timeout*")
        assert timeouts.stdout.split() == ["8", "8"]

    def test_a_narrow_router_says_so_in_both_directions(self, lab, net):
        public, private, wan = lab.host("node1"), lab.host("node3"), net.routers["office"].address
        assert ask(private, public.address, size=1400)[0] == wan
        assert ask(private, public.address, size=1401) == ["EMSGSIZE"]
        assert ask(public, wan, 7999, size=1401) == ["EMSGSIZE"]
        public.run("ip route flush cache")

    def test_no_route_leads_out_of_the_lab(self, lab, net):
        lan, bridge = ("192.168.1.0/24", None), (str(lab.services.place.network.subnet), None)
        for router in net.routers.values():
            assert routes(router) == {lan, bridge}
        for name in ("node2", "node3"):
            assert routes(lab.host(name)) == {lan, ("default", "192.168.1.1")}
            assert lab.host(name).run("getent hosts services.lab.example").stdout

    def test_ansible_tells_hosts_of_one_address_apart(self, lab, net, tmp_path, venv):
        assert net.address("node2") == net.address("node3") == "192.168.1.10"
        assert_ansible_reaches(lab, net, tmp_path, venv)

    def test_a_host_is_in_one_site_at_most(self, lab, net):
        with pytest.raises(LabError, match="only one site"), lab.wired(other=Site("node2")):
            pass


def assert_ansible_reaches(lab, net, folder, venv):
    fleet, names = Fleet(lab, folder, venv), ["node2", "node3"]
    fleet.use(*(f"{name} {net.ssh_variables(name)}" for name in names))
    outcome = fleet.run(["ansible", "all", "-i", str(fleet.inventory), "-m", "raw", "-a", "hostname"])
    assert dict(re.findall(r"^(\w+) \| CHANGED.*\n(\w+)", outcome.stdout, re.M)) == {n: n for n in names}


@pytest.mark.usefixtures("restored")
class TestOneChange:
    def test_a_shared_lan_behind_a_slow_router_that_forwards_ssh(self, lab, tmp_path, venv):
        public, first, second = lab.hosts[:3]
        site = Site("node2", "node3", subnet="192.168.7.0/24", ssh="forwarded", link=Link(delay_ms=10))
        with lab.wired(home=site) as net, mirror(public), mirror(second):
            assert ask(first, "192.168.7.11")[0] == "192.168.7.10"
            assert float(ask(first, public.address)[2]) >= 0.02
            assert_ansible_reaches(lab, net, tmp_path, venv)

    def test_jumbo_packets_need_two_jumbo_links(self, lab):
        near, far = lab.hosts[:2]
        with mirror(far), near.shaped(Link(mtu=9000)):
            assert ask(near, far.address, size=9000, patience=1) == ["silence"]
            with far.shaped(Link(mtu=9000)):
                assert ask(near, far.address, size=9000)[0] == near.address

    def test_a_slow_link_is_slow_in_both_directions(self, lab):
        slow, other = lab.hosts[:2]
        with slow.shaped(Link(mtu=1460, mbit=8, delay_ms=25)), mirror(other):
            assert ask(slow, other.address, size=1461) == ["EMSGSIZE"]
            assert float(ask(slow, other.address, size=1460)[2]) >= 0.05
            for sender, receiver in ((slow, other), (other, slow)):
                sink = 'import socket; s = socket.create_server(("", 7000)); print(flush=True);'
                sink += 'print(len(s.accept()[0].makefile("rb").read()))'
                with receiver.popen(f"timeout 30 python3 -c '{sink}'", stdout=subprocess.PIPE) as process:
                    process.stdout.readline()
                    start = time.monotonic()
                    sender.run(f"head -c 1000000 /dev/zero >/dev/tcp/{receiver.address}/7000")
                    assert process.stdout.readline() == "1000000\n"
                    assert time.monotonic() - start > 0.9

    def test_ipv6(self, lab):
        near, far = lab.hosts[:2]
        with near.with_ipv6(engine=True) as source, far.with_ipv6(engine=False) as target, mirror(far):
            assert ask(near, target)[0] == source
            assert ["DOCKER" in host.run("ip6tables-save").stdout for host in (near, far)] == [True, False]
        assert "DOCKER" not in near.run("ip6tables-save").stdout

    def test_hosts_take_a_new_address_in_turn(self, lab):
        fixed = lab.hosts[0]
        with slow_to_forget(fixed):
            for host in lab.hosts[1:3]:
                with mirror(host):
                    with host.readdressed() as address:
                        assert host.address not in host.run("hostname -I").stdout.split()
                        assert ask(fixed, address)[0] == fixed.address
                    assert ask(fixed, host.address)[0] == fixed.address

    def test_a_router_takes_an_address_that_a_host_had(self, lab):
        fixed, host = lab.hosts[:2]
        with slow_to_forget(fixed), mirror(host):
            with host.readdressed() as address:
                assert ask(fixed, address)[0] == fixed.address
            with lab.wired(home=Site(host.name, forward={7999: (host.name, 7000)})) as net:
                assert net.routers["home"].address == address
                assert ask(fixed, address, 7999)[0] == fixed.address
