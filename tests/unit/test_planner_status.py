from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.status import fleet_status

from .factories import fleet, key, provisioned, survey, with_job


def test_unreachable_member_is_described_from_its_peers_table():
    surveys = provisioned(fleet("ab", coordinator="hub"))
    del surveys["b"]

    nodes = fleet_status(fleet("nab", coordinator="hub"), surveys | {"n": survey("n")})["nodes"]

    fields = ("host", "reachable", "running", "address", "node_rank", "public_key")
    assert [tuple(node[field] for field in fields) for node in nodes] == [
        ("n", True, False, None, 0, None),
        ("a", True, True, "10.100.10.1", 1, key("a")),
        ("b", False, False, "10.100.10.2", 2, key("b")),
        ("hub", True, True, "10.100.10.3", None, key("hub")),
    ]


def test_job_is_null_before_the_first_and_unknown_when_no_host_answers():
    surveys = provisioned(fleet())

    assert fleet_status(fleet(), surveys)["job"] is None
    assert fleet_status(fleet(), {})["job"]["state"] == "unknown"
    assert fleet_status(fleet(), with_job(surveys, state="failed"))["job"]["state"] == "failed"
