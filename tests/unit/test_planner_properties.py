import re
from ipaddress import IPv4Address

from hypothesis import given, settings
from hypothesis import strategies as st

from ansible_collections.wiretrain.fleet.plugins.module_utils.host import wgconf
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import links, members, ranks

from . import factories

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)
names = st.text("abAB01-_./é ", min_size=1, max_size=70)


@st.composite
def fleets(draw):
    size = draw(st.integers(1, 14))
    hosts = draw(st.lists(names, min_size=size, max_size=size, unique=True))
    pins = draw(st.permutations(range(1, 15)))
    host_vars = {
        name: {
            "mesh_address": draw(st.sampled_from([None, None, f"10.100.10.{pin}"])),
            "mesh_endpoint": draw(st.sampled_from([f"h{pin}.example", f"[2001:db8::{pin}]:4000", "none"])),
            "job_procs": draw(st.integers(1, 8)),
        }
        for name, pin in zip(hosts, pins, strict=False)
    }
    coordinator = hosts.pop() if size > 1 and draw(st.booleans()) else None
    return factories.fleet(hosts, coordinator=coordinator, host_vars=host_vars, mesh_subnet="10.100.10.0/28")


def table_of(fleet):
    return factories.table(fleet, {n: factories.survey(n, public_key=factories.key(n)) for n in fleet.hosts})


@seeded
@given(fleets())
def test_addresses_are_unique_and_follow_pins_then_inventory_order(fleet):
    addresses = {name: IPv4Address(member["address"]) for name, member in table_of(fleet)["members"].items()}

    pins = {name: pin for name, host in fleet.hosts.items() if (pin := host.settings.mesh_address)}
    others = [addresses[name] for name in fleet.hosts if name not in pins]
    assert len(set(addresses.values())) == len(fleet.hosts)
    assert set(addresses.values()) <= set(fleet.settings.mesh_subnet.hosts())
    assert pins.items() <= addresses.items()
    assert others == sorted(others)


@seeded
@given(fleets())
def test_every_node_has_every_other_as_that_one_sees_itself(fleet):
    table = table_of(fleet)
    configs = {name: sections(wgconf.render({"host": name, "table": table})) for name in fleet.hosts}

    for name, (_, *peers) in configs.items():
        assert {(peer["PublicKey"], peer["AllowedIPs"], peer.get("Endpoint")) for peer in peers} == {
            (
                factories.key(peer),
                configs[peer][0]["Address"].replace("/28", "/32"),
                host.endpoint and str(host.endpoint),
            )
            for peer, host in fleet.hosts.items()
            if peer != name
        }


def sections(config):
    return [dict(re.findall(r"^(\w+) = (.*)", part, re.M)) for part in config.split("\n\n")]


@seeded
@given(fleets())
def test_ranks_are_contiguous_and_aliases_sort_in_inventory_order(fleet):
    addresses = {name: member["address"] for name, member in table_of(fleet)["members"].items()}
    procs = {host.name: host.settings.job_procs for host in fleet.trainers}

    nodes = ranks.participants(fleet, addresses, procs)

    trainers = [nodes[name] for name in procs]
    workers = [node["first_rank"] + local for node in trainers for local in range(node["procs"])]
    assert [node["node_rank"] for node in trainers] == list(range(len(procs)))
    assert workers == list(range(sum(procs.values())))
    assert sorted(trainers, key=lambda node: node["alias"]) == trainers
    assert all((nodes[name]["node_rank"], nodes[name]["procs"]) == (None, 0) for name in nodes.keys() - procs)


@seeded
@given(st.lists(names, min_size=2, unique=True))
def test_any_names_give_distinct_dns_labels(hosts):
    labels = {members.hostname("My_Mesh", name) for name in hosts}

    assert len(labels) == len(hosts)
    for label in labels:
        assert len(label) <= 63
        assert label.isascii()
        assert label.replace("-", "").isalnum()


@seeded
@given(st.integers(2, 200))
def test_each_host_is_probed_against_the_leader_and_no_link_twice(size):
    hosts = [f"h{number}" for number in range(size)]

    pairs = [frozenset(pair) for pair in links.pairs(hosts, hosts[-1])]

    assert len(set(pairs)) == len(pairs) <= max(120, 3 * size)
    assert {len(pair) for pair in pairs} == {2}
    assert {frozenset((name, hosts[-1])) for name in hosts[:-1]} <= set(pairs)
