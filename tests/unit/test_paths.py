"""The choice of endpoints, relays and MTUs."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wiretrain_node.mesh import endpoints, pathmtu, peering
from wiretrain_node.mesh.paths import Paths

from .factories import fleet, provisioned

LIVE = peering.LivePeer("198.51.100.9:4000", frozenset(), 25, 0, 0, 0)


def table_of(hosts="abcd", **variables):
    return provisioned(fleet(hosts, **variables))["a"]["membership"]["table"]


def member(*addresses, given=False):
    return {"local_addresses": list(addresses), "port": 51820, "endpoint_is_given": given}


def test_the_lan_comes_first_unless_the_user_has_named_an_endpoint():
    def order(peer):
        found = endpoints.candidates(
            member("192.168.1.10/24"), peer, resolved=["named:1"], observed=["seen:2"], ipv6=False
        )
        return [endpoint.partition(":")[0] for endpoint in found]

    addresses = ("10.0.0.5/8", "192.168.1.11/24", "2001:db8::5/64")
    assert order(member(*addresses)) == ["192.168.1.11", "named", "seen", "10.0.0.5"]
    assert order(member(*addresses, given=True))[:2] == ["named", "192.168.1.11"]
    assert order(member("192.168.1.10/24")) == ["named", "seen"]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.sets(st.frozensets(st.sampled_from("abcde"), min_size=2, max_size=2)),
    st.lists(st.sampled_from([True, False, "auto"]), min_size=5, max_size=5),
)
def test_both_ends_choose_the_same_relay_and_never_a_forbidden_one(direct, relays):
    table = table_of(
        "abcde", host_vars={h: {"mesh_relay": relay} for h, relay in zip("abcde", relays, strict=True)}
    )
    nodes = {host: Paths({"host": host, "table": table}, 0, ipv6=False) for host in "abcde"}
    for a, b in direct:
        nodes[a].answered(b, 0, rtt=0)
        nodes[b].answered(a, 0, rtt=0)
    for node in nodes.values():
        node.sightings = {helper: nodes[helper].sightings_of(node.lost(1), 1) for helper in node.helpers}
    for host, node in nodes.items():
        for peer in node.lost(1):
            able = [
                h
                for h in nodes
                if {frozenset((h, host)), frozenset((h, peer))} <= direct and relays["abcde".index(h)]
            ]
            preferred = [h for h in able if relays["abcde".index(h)] is True]
            assert node.relay(peer, 1) == nodes[peer].relay(host, 1) == next(iter(preferred + able), None)


def test_a_lost_peer_is_dialled_in_turn_where_it_last_was_and_where_it_may_be():
    paths = Paths({"host": "a", "table": table_of()}, 0, ipv6=False)
    paths.links["b"].resolved = ["203.0.113.1:51820"]
    paths.answered("b", 0, rtt=0)
    paths.observe("b", LIVE, 0)
    tried = [(now, paths.links["b"].target) for now in range(20) if paths.dial("b", now)]
    assert tried[0][0] == 8
    assert [target for _, target in tried[:3]] == [LIVE.endpoint, "203.0.113.1:51820", LIVE.endpoint]
    assert (paths.out_of_reach(10, seconds=20), "b" in paths.out_of_reach(30, seconds=20)) == ([], True)


@pytest.mark.parametrize(("stale", "ends_on_spare"), [(True, True), (False, False)])
def test_the_spare_address_is_kept_only_where_the_own_does_not_work(stale, ends_on_spare):
    """Either the own address never works again, or an outage ends just as the spare one is tried."""
    paths = Paths({"host": "a", "table": table_of("ab")}, 0, ipv6=False)
    live = {"key": replace(LIVE, allowed_ips=frozenset(f"{address}/32" for address in paths.pings()))}
    paths.answered("b", 0, rtt=0)
    is_back, last_silent = False, 0
    for now in range(90):
        route = paths.choose(now, live=live)["b"]
        is_back |= route.is_from_spare
        if is_back and (route.is_from_spare or not stale):
            paths.answered("b", now + 0.5, rtt=0)
        last_silent = last_silent if route.is_direct else now

    assert route.is_from_spare == ends_on_spare
    assert last_silent < 20


def test_a_relayed_pair_gets_the_narrower_leg_and_a_set_mtu_is_kept():
    for mesh_mtu, expected in (("auto", 1232), (1400, 1400)):
        paths = Paths({"host": "a", "table": table_of(mesh_mtu=mesh_mtu)}, 0, ipv6=False)
        paths.answered("c", 0, rtt=0)
        paths.links["c"].mtu = 1392
        paths.sightings = {"c": {"b": {"endpoint": None, "mtu": 1232}}}
        assert paths.mtu("b", 1) == expected


@pytest.mark.parametrize("fragments_arrive", [True, False])
@pytest.mark.parametrize("known", [None, 1232, 8920])
@pytest.mark.parametrize(("path", "expected"), [(8940, 8920), (1440, 1440), (1400, 1392), (1220, 1216)])
def test_the_largest_whole_packet_is_found(path, expected, known, fragments_arrive):
    sent = []

    def exchange(size):
        sent.append(size)
        if len(sent) % 7 == 0 or (size > path and not fragments_arrive):  # Some are lost anyway.
            return None
        return sum(each > path for each in sent) * fragments_arrive

    assert pathmtu.measure(exchange, largest=8920, known=known) == expected


def test_a_dead_path_has_no_mtu():
    assert pathmtu.measure(lambda size: None, largest=1420, known=None) is None
