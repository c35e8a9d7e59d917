import pytest

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import nodes

from .factories import GIB, fleet, gpus, survey, table


def spec(variables=None, *, of="a", pip=None, **facts):
    hosts = fleet("a", coordinator="hub", **variables or {})
    return nodes.node_spec(
        hosts, of, survey(of, **facts), table(hosts, {}), image="image", pip=pip, keep_clear=[]
    )


@pytest.mark.parametrize(
    ("variables", "flag", "minors"),
    [
        ({"node_gpus": "all"}, "all", [7, 6, 5]),
        ({"node_gpus": 2}, "2", [7, 6]),
        ({"node_gpus": 0}, None, []),
        ({"node_gpus": None, "node_gpu_devices": ["gpu-0002", 0]}, '"device=GPU-0000,GPU-0002"', [7, 5]),
    ],
)
def test_gpus(variables, flag, minors):
    node = spec(variables, gpus=gpus(3))

    assert (node["gpus"], node["gpu_minors"]) == (flag, minors)


def test_coordinator_gets_no_gpu():
    assert spec({"node_gpus": "all"}, of="hub", gpus=gpus(3))["gpus"] is None


def test_shared_memory_is_half_and_steady_across_boots():
    assert {spec(memory_bytes=64 * GIB + wobble)["shm_bytes"] for wobble in (-9000, 9000)} == {32 * GIB}
    assert spec({"node_shm_size": "1g"})["shm_bytes"] == GIB


def test_workers_are_the_ssh_user_and_never_root():
    assert spec(login_user="1001:100")["user"] == "1001:100"
    assert spec(login_user=None)["user"] == "61000:61000"
    assert spec({"node_user": "7:8"})["user"] == "7:8"
    assert spec({"node_user": "3141592653"})["user"] == "3141592653:3141592653"


def test_only_the_ssh_user_brings_its_groups():
    def groups(**variables):
        return spec(variables, login_user="1001:100", login_groups=[44, 2000])["groups"]

    assert [groups(), groups(node_user="1001:7"), groups(node_user="7")] == [[44, 2000], [44, 2000], []]


def test_a_bridge_keeps_clear_of_peers_at_private_addresses():
    endpoints = {"a": "172.18.4.9", "b": "172.18.200.1:7", "c": "c.example", "d": "[2001:db8::1]"}
    hosts = fleet("abcd", host_vars={name: {"mesh_endpoint": text} for name, text in endpoints.items()})

    assert nodes.peer_networks(table(hosts, {name: survey(name) for name in "abcd"})) == ["172.18.0.0/16"]


@pytest.mark.parametrize(
    ("line", "packages"),
    [
        ("lib @ git+https://git.example/lib.git", ["git"]),
        ("# git+https://git.example/lib.git", []),
        ("gitdb", []),
    ],
)
def test_a_requirement_in_git_brings_git(line, packages):
    assert spec(pip=nodes.Requirements(f"numpy\n{line}\n", ""))["packages"] == packages
