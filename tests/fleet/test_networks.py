"""Each pair finds its path by itself. The inventory says only how SSH reaches each host."""

import time
from itertools import combinations

import pytest

from wiretrain_lab import Lab, Link, Site

from ..waiting import holds_for, wait_for
from .checks import assert_job_advances, assert_path, dropping, link, reaches, release, steady, unanswered
from .harness import Fleet, wipe

HOSTS = [f"node{number}" for number in range(1, 6)]
NAT_SECONDS = 4


@pytest.fixture(scope="module")
def wide_lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("wide-lab"))
    try:
        lab.up(hosts=len(HOSTS))
        yield lab
    finally:
        lab.down()


@pytest.fixture
def fleet(wide_lab, venv, tmp_path):
    wipe(wide_lab)
    for host in wide_lab.hosts:
        host.run("ip route flush cache")
    return Fleet(wide_lab, tmp_path, venv)


@pytest.mark.journey
def test_a_job_trains_over_direct_lan_punched_and_relayed_pairs(fleet):
    """All three sites use 192.168.1.0/24, and three hosts have the same address in it."""
    with fleet.lab.wired(
        home=Site("node2", udp_timeout=NAT_SECONDS),
        office=Site("node3"),
        cafe=Site("node4", "node5", nat="random", ssh="forwarded"),
    ) as net:
        assert net.address("node2") == net.address("node3") == net.address("node4")
        fleet.use(*HOSTS, net=net)
        assert "10 link(s) carry bulk TCP" in fleet.cli("up").stdout

        unrelayed = {("node1", host): "direct" for host in HOSTS[1:]}
        unrelayed |= {("node2", "node3"): "punched", ("node4", "node5"): "lan"}
        for pair in combinations(HOSTS, 2):
            assert_path(fleet, *pair, unrelayed.get(pair, "relayed"), None if pair in unrelayed else "node1")
        assert link(fleet, "node2", "node3")["endpoint"] == link(fleet, "node1", "node3")["endpoint"]

        endpoint = link(fleet, "node1", "node2")["endpoint"]
        holds_for(
            lambda: link(fleet, "node1", "node2")["endpoint"] == endpoint, "the mapping", 2 * NAT_SECONDS
        )
        assert reaches(fleet, "node1", "10.100.10.2")

        trained = fleet.play("train", job_script="minimal.py").stdout
        assert "succeeded after" in trained
        assert "5 worker(s) on 5 node(s)" in trained


def test_random_nats_need_a_relay_and_only_relays_forward(fleet):
    with fleet.lab.wired(
        home=Site("node2", nat="random", ssh="forwarded"),
        cafe=Site("node3", nat="random"),
        office=Site("node4", nat="random", forward={51999: ("node4", 51820)}),
    ) as net:
        forwarded = f"node4 mesh_endpoint={net.routers['office'].address}:51999"
        fleet.use("node1", "node2", "node3", forwarded, net=net)
        fleet.play("provision")
        assert_path(fleet, "node2", "node3", "relayed", "node1")
        for host in ("node2", "node3"):
            assert_path(fleet, host, "node4", "direct")

        fleet.use("node1 mesh_relay=false", "node2", "node3", forwarded, net=net)
        fleet.play("provision")
        assert_path(fleet, "node2", "node3", "relayed", "node4")
        rules = {
            host: fleet.node(host, "iptables -S FORWARD").stdout.splitlines() for host in ("node1", "node4")
        }
        assert rules["node1"] == ["-P FORWARD DROP"]
        assert rules["node4"] == ["-P FORWARD DROP", "-A FORWARD -i wg0 -o wg0 -j ACCEPT"]

        refused = fleet.play("provision", mesh_relay=False, mesh_link_timeout=5, ok=False).stdout
        assert "node2: no WireGuard handshake with node3" in refused
        assert "no relay reaches both. Allow inbound UDP 51820 on node3" in refused


def test_ipv6_where_both_have_it_and_a_relay_where_not(fleet):
    only_v6, both, _, old_engine, other_v6 = fleet.lab.hosts
    with (
        only_v6.with_ipv6() as first,
        both.with_ipv6() as second,
        old_engine.with_ipv6(engine=False),
        other_v6.with_ipv6() as fifth,
        dropping(only_v6),
        dropping(other_v6),
    ):
        fleet.use(
            f"node1 mesh_endpoint={first}",
            f"node2 mesh_endpoint=[{second}]:51820",
            "node3",
            "node4",
            f"node5 mesh_endpoint={fifth}",
        )
        warnings = " ".join(fleet.play("provision").stderr.split())
        assert "[WARNING]: node4: its Docker engine gives containers no IPv6" in warnings
        assert_path(fleet, "node1", "node2", "direct")
        assert link(fleet, "node2", "node1")["endpoint"] == f"[{first}]:51820"
        assert_path(fleet, "node1", "node3", "relayed", "node2")
        assert_path(fleet, "node2", "node3", "lan")
        assert len(fleet.inspect("node1")["HostConfig"]["PortBindings"]) == 1

        # After a packet over IPv4, the fast wireguard-go would send the next to the last IPv6 peer.
        assert_path(fleet, "node2", "node5", "direct")
        assert unanswered(fleet, "node2", ["node3", "node1", "node3", "node5"] * 10) == []


def test_each_pair_gets_the_mtu_of_its_own_path(fleet):
    def reassembled():
        return [
            fleet.node(host, "grep ^Ip: /proc/net/snmp").stdout.split("\n")[1].split()[15]
            for host in HOSTS[:4]
        ]

    node1, node2, *_ = fleet.lab.hosts
    with (
        node1.shaped(Link(mtu=9000)),
        node2.shaped(Link(mtu=9000)),
        fleet.lab.wired(
            cloud=Site("node3", link=Link(mtu=1460)), vpn=Site("node4", link=Link(mtu=1300))
        ) as net,
    ):
        net.routers["vpn"].run(
            "nft 'add table ip hole; add chain ip hole in { type filter hook prerouting priority -450; };"
            "add rule ip hole in ip frag-off & 0x3fff != 0 drop;"
            "add chain ip hole out { type filter hook output priority 0; };"
            "add rule ip hole out ip protocol icmp drop'"
        )
        for host in (node1, node2):  # SSH must get through the hole.
            host.run(f"ip route add {net.routers['vpn'].address} dev eth0 advmss 1200")
        fleet.lab.services.run(
            f"ip route add {net.routers['vpn'].address} dev eth0 mtu 1300"
        )  # Downloads too.
        fleet.use(*HOSTS[:4], net=net)
        try:
            fleet.play("provision")
            # The link's MTU less WireGuard's 60 bytes, in steps of 16, and never above the uplink's less 80.
            expected = {"node2": 8920, "node3": 1392, "node4": 1232}
            for peer, mtu in expected.items():
                for ends in (("node1", peer), (peer, "node1")):
                    wait_for(
                        lambda ends=ends, mtu=mtu: link(fleet, *ends)["mtu"] == mtu, f"MTU {mtu} for {ends}"
                    )
            assert "mtu 9000" in fleet.node("node1", "ip link show eth0").stdout
            assert "mtu 1392" in fleet.node("node1", "ip route get 10.100.10.3").stdout

            for number in (2, 3, 4):
                before = reassembled()
                rates = fleet.ask("node1", "bandwidth", address=f"10.100.10.{number}", seconds=1)
                assert rates["in"]
                assert rates["out"]
                # Only the supervisors' own probes, which go on, arrive in pieces.
                assert all(int(new) - int(old) < 30 for old, new in zip(before, reassembled(), strict=True))
        finally:
            for host in (node1, node2, fleet.lab.services):
                host.run(f"ip route del {net.routers['vpn'].address}")


def test_paths_come_back_with_no_controller(fleet):
    node1, node2, node3, *_ = fleet.lab.hosts
    names = fleet.lab.services.set_names
    names({"moving.lab.example": node1.address})
    hosts = ["node1 mesh_endpoint=moving.lab.example", "node2", "node3"]
    with fleet.lab.wired(home=Site("node2", nat="random")) as net:
        fleet.use(*hosts, net=net)
        fleet.play("provision")
        node3.stop()
        late = time.monotonic() + 60
        try:
            fleet.use(*hosts[:2], net=net)
            fleet.play("train", **steady("moving"), job_wait=False, job_peer_timeout=90)

            # node2's router drops what comes from the new address, and no third node can tell it.
            with node1.readdressed() as address:
                names({"moving.lab.example": address})
                wait_for(
                    lambda: link(fleet, "node2", "node1")["endpoint"] == f"{address}:51820", "the new address"
                )
                assert_job_advances(fleet)
            names({"moving.lab.example": node1.address})
            holds_for(lambda: fleet.job()["state"] == "running", "the job", max(0, late - time.monotonic()))
        finally:
            node3.start()
        for peer in ("node1", "node2"):
            assert_path(fleet, "node3", peer, "direct")
        node3.run("docker restart wiretrain")
        for peer in ("node1", "node2"):
            assert_path(fleet, "node3", peer, "direct")

        with dropping(node1, f"-s {net.routers['home'].address}"):
            assert_path(fleet, "node1", "node2", "relayed", "node3")
            assert_job_advances(fleet)
        assert_path(fleet, "node1", "node2", "direct")
        assert_job_advances(fleet)
        assert fleet.job()["attempt"] == 1
        release(fleet, node1.name, node2.name)


@pytest.mark.parametrize("mover", ["node1", "node2"])
def test_a_host_that_its_peer_has_dialled_moves_behind_nat(fleet, mover):
    """The mover's NAT has then tied the flow to the address that it is about to lose."""
    (other,) = {"node1", "node2"} - {mover}
    fleet.use("node1", "node2")
    # Its own first packets are dropped before its NAT sees them.
    rule = "PREROUTING -i br+ -p udp --sport 51820 -m length --length 176 -j DROP"  # Handshake initiations.
    with fleet.lab.host(mover).changed(f"iptables -t raw -I {rule}", f"iptables -t raw -D {rule}"):
        fleet.play("provision")

    with fleet.lab.wired(home=Site(mover)) as net:
        wait_for(
            lambda: (
                link(fleet, other, mover)["endpoint"].startswith(f"{net.routers['home'].address}:")
                and reaches(fleet, other, fleet.members(other)[mover]["address"])
            ),
            "the tunnel",
            60,
        )
        assert_path(fleet, mover, other, "direct")
