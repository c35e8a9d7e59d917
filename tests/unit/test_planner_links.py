from itertools import combinations

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import links
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.problems import Problems

from .factories import fleet, provisioned

ABC = fleet("abc")


def findings(surveys, hosts=ABC):
    problems = Problems()
    links.check(hosts, surveys, problems)
    return problems.lines()


def probed(**clocks):
    surveys = provisioned(fleet(list(clocks)))
    for a, b in combinations(clocks, 2):
        surveys[a]["supervisor"]["links"][b] = {"failed": None, "clock_ahead_s": clocks[b] - clocks[a]}
    return surveys


def failing(stage, hosts=ABC):
    surveys = provisioned(hosts)
    surveys["a"]["supervisor"]["links"]["b"] = {"failed": stage, "error": "timed out"}
    return surveys


def test_small_clock_differences_pass():
    assert findings(probed(a=0, b=2, c=-2)) == []


def test_the_odd_clock_is_named_whichever_end_probed():
    [first] = findings(probed(a=-30, b=0, c=0))
    [last] = findings(probed(a=0, b=0, c=30))

    assert first.startswith("a: its clock is 30 s behind its peers'")
    assert last.startswith("c: its clock is 30 s ahead of its peers'")


def test_clocks_that_drift_apart_in_steps_name_the_pair():
    [line] = findings(probed(a=0, b=4, c=8))

    assert line.startswith("a, c: their clocks are 8 s apart")


def test_the_minority_is_named_for_another_image_or_version():
    hosts = fleet(node_gpus=1)
    surveys = provisioned(hosts)
    surveys["a"]["node"]["image_digest"] = "sha256:stale"
    surveys["b"]["node"]["nccl"] = "2.27.3"

    image, version = findings(surveys, hosts)

    assert image.startswith(f"a: {hosts.settings.node_image} is a different image here than on b, c.")
    assert version.startswith(
        "b: has torch 2.13.0 with NCCL 2.27.3, but a, c has torch 2.13.0 with NCCL 2.28.9"
    )


def test_another_architecture_or_the_coordinators_torch_may_differ():
    hosts = fleet(coordinator="hub")
    surveys = provisioned(hosts)
    surveys["a"]["node"].update(architecture="arm64", image_digest="sha256:arm")
    surveys["hub"]["node"].update(image="small", image_digest="sha256:small", torch="2.12.0")

    assert findings(surveys, hosts) == []


def test_missing_handshake_names_the_port_that_is_dialled():
    hosts = fleet(host_vars={"b": {"mesh_endpoint": "b.example:4000"}})

    assert findings(failing("connect", hosts), hosts) == [
        "a: no WireGuard handshake with b at b.example:4000 after 30 s, and no relay reaches both. "
        "Allow inbound UDP 4000 on b, or set mesh_endpoint."
    ]


def test_missing_ipv6_or_a_missing_endpoint_is_the_remedy():
    over_ipv6 = fleet(host_vars={"b": {"mesh_endpoint": "2001:db8::b"}})
    hidden = fleet(mesh_endpoint="none")

    assert "That takes IPv6, and the node of a, b has none" in findings(failing("connect", over_ipv6))[0]
    assert "Forward UDP 51820 to b" in findings(failing("connect", hidden))[0]


def test_missing_handshake_from_behind_nat_names_the_other_end():
    hosts = fleet(host_vars={"b": {"mesh_endpoint": "none"}})

    [line] = findings(failing("connect", hosts), hosts)

    assert "with b, which dials a.example:51820" in line
    assert "Allow inbound UDP 51820 on a" in line


def test_link_with_a_path_is_not_blamed_on_the_endpoint():
    surveys = failing("connect")
    surveys["a"]["supervisor"]["tunnel"]["peers"]["b"] = {"path": "direct"}

    assert findings(surveys) == ["a: b does not answer (timed out), though a direct path leads there."]


def test_stalled_bulk_transfer_points_at_the_mtu():
    [line] = findings(failing("bulk"))

    assert line.startswith("a: small packets reach b")
    assert "MTU black hole. Lower mesh_mtu" in line


def test_dead_node_and_dead_tunnel():
    surveys = provisioned(ABC)
    surveys["a"]["supervisor"] = None
    surveys["b"]["supervisor"]["tunnel"]["error"] = "no /dev/net/tun"

    assert findings(surveys) == [
        "a: its node is not running. Run provision.yml.",
        "b: the tunnel is down: no /dev/net/tun",
    ]


def test_limited_run_probes_only_links_that_both_ends_have():
    tables = {name: survey["membership"]["table"] for name, survey in provisioned(ABC).items()}
    tables["b"] = provisioned(fleet("ab"))["b"]["membership"]["table"]

    assert links.probes(ABC, tables, up="abc", probers="c") == {"c": {"a": "10.100.10.1"}}
    assert list(links.pending("abc", tables)) == ["b <-> c"]


def test_the_survey_tries_the_links_that_would_be_tested():
    hosts = fleet([f"h{number}" for number in range(20)])
    tables = {name: survey["membership"]["table"] for name, survey in provisioned(hosts).items()}

    due = links.probes(hosts, tables, up=list(tables), probers=list(tables))

    assert links.first_probes(hosts) == {name: list(peers) for name, peers in due.items()}


def test_only_a_survey_that_passed_the_very_links_spares_a_second_call():
    passed, untested = probed(a=0, b=0, c=0)["a"], provisioned(ABC)["c"]
    del untested["supervisor"]["links"]

    assert links.has_passed(passed, ["b", "c"])
    assert not links.has_passed(passed, ["b"])
    assert not links.has_passed(failing("bulk")["a"], ["b"])
    assert not links.has_passed(untested, [])
