import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import (
    launch,
    recovery,
    succession,
)

from .factories import fleet, holding, job, provisioned, settings

ORIGIN = launch.Origin(code="code", started_by="ada", folder="here:/", commit=None, token="token")


def planned(hosts, surveys=None):
    return launch.plan_launch(hosts, surveys or provisioned(hosts), ["train.py"], ORIGIN)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"job_rdzv_conf": {"read_timeuot": 5}}, "has read_timeuot, but c10d takes only"),
        ({"job_rdzv_conf": {"is_host": 1}}, "has is_host"),
        ({"job_rdzv_conf": {"store_type": "file"}}, "needs job_rdzv_endpoint"),
        ({"job_rdzv_endpoint": "etcd.example:2379"}, "only for your own etcd"),
        (
            {"job_rendezvous": "ETCD", "job_rdzv_endpoint": "http://etcd.example"},
            "must be etcd's `host:port`",
        ),
        ({"job_min_nodes": 4}, "there are 3 trainer(s)"),
        ({"job_resume_args": "--resume"}, "needs job_checkpoint_dir"),
    ],
)
def test_mistakes(given, said):
    [mistake] = recovery.mistakes(settings(**given), trainers=3)
    assert said in mistake


def test_ranks_follow_the_inventory_among_the_nodes_present():
    new = planned(fleet("cab", coordinator="hub", job_rendezvous="static", host_vars={"a": {"job_procs": 2}}))
    nodes = world.seat(new["nodes"], ["b", "hub", "a"])

    assert [(host, node["first_rank"]) for host, node in nodes.items()] == [("a", 0), ("b", 2), ("hub", 3)]
    arguments = world.torchrun_arguments(new, nodes, "b", attempt=2)
    assert {"--nnodes=2", "--node_rank=1", f"--rdzv_endpoint={nodes['a']['address']}:29400"} <= set(arguments)


def test_only_an_elastic_job_restarts_by_default_and_starts_without_a_follower():
    elastic = fleet(job_min_nodes=2)
    surveys = provisioned(elastic)
    assert (planned(fleet())["max_restarts"], planned(elastic)["max_restarts"]) == (0, 3)

    launch.check_ready(elastic, {name: surveys[name] for name in "ab"}, code_bytes=0)
    with pytest.raises(WiretrainError, match="a: the job needs it"):
        launch.check_ready(elastic, {name: surveys[name] for name in "bc"}, code_bytes=0)


@pytest.mark.parametrize(
    ("given", "members", "holders", "action"),
    [
        ({}, "ab", "ab", "attach"),
        ({"job_min_nodes": 1}, "ab", "ab", "join"),
        ({"job_max_restarts": 1}, "abc", "ab", "join"),
        ({}, "abc", "ab", "launch"),
        ({"job_max_restarts": 1}, "abc", "bc", "launch"),
    ],
)
def test_a_host_that_lacks_the_running_launch(given, members, holders, action):
    hosts = fleet(**given)
    surveys, new = provisioned(hosts), planned(hosts)
    for name in holders:
        surveys[name]["job"] = job(members, identity=new["identity"], terms=new["terms"])

    assert succession.decide(new, hosts.settings, surveys)[0] == action


@pytest.mark.parametrize(
    ("reason", "wanted", "action"),
    [("short_of_hosts", "ab", "launch"), ("short_of_hosts", "abc", "attach"), (None, "ab", "attach")],
)
def test_a_job_that_waits_for_a_host_is_replaced_only_by_a_run_that_leaves_it_out(reason, wanted, action):
    hosts = fleet(job_hosts=",".join(wanted), job_max_restarts=1)
    new, surveys = planned(hosts), provisioned(hosts)
    del new["nodes"]["c"], surveys["c"]
    for survey in surveys.values():
        survey["job"] = job("abc", identity=new["identity"], terms=new["terms"], reason=reason)

    assert succession.decide(new, hosts.settings, surveys, list(wanted))[0] == action


def test_a_job_that_was_stopped_only_to_be_replaced_is_launched_again():
    hosts = fleet()
    surveys, new = provisioned(hosts), planned(hosts)
    surveys["a"]["runs"] = [holding(job(identity=new["identity"], state="stopped", reason="replaced"))]

    assert succession.decide(new, hosts.settings, surveys)[0] == "launch"


def test_a_host_cannot_join_on_other_terms():
    launched, now = planned(fleet(job_min_nodes=1, job_checkpoint_dir="out")), fleet(job_min_nodes=1)
    surveys = provisioned(now)
    surveys["a"]["job"] = job("a", identity=launched["identity"], terms=launched["terms"])

    with pytest.raises(WiretrainError, match=r"only with the .*job_checkpoint_dir"):
        succession.decide(planned(now), now.settings, surveys)


def running(hosts):
    """The surveys of hosts a to c under a job that a and b have begun."""
    surveys = provisioned(fleet("abc"))
    first = planned(hosts, {name: surveys[name] for name in "ab"})
    for name in "ab":
        record = job("ab", launch=first["id"], identity=first["identity"], terms=first["terms"])
        surveys[name].update(job=record, runs=[holding(record, launch=first)])
    return surveys


@pytest.mark.parametrize(("replace", "action"), [(False, "attach"), (True, "launch")])
def test_other_recovery_settings_replace_a_running_job_or_are_named(replace, action):
    surveys = running(fleet("ab"))
    del surveys["c"]
    hosts = fleet("ab", job_max_restarts=5, job_timeout=60, job_replace=replace)
    new = planned(hosts, surveys)

    decided, current = succession.decide(new, hosts.settings, surveys)

    assert (decided, succession.unapplied(new, current, surveys, hosts.settings)) == (
        action,
        ["job_max_restarts", "job_timeout"],
    )


def test_no_host_joins_while_another_has_changed_its_number_of_workers():
    surveys = running(fleet("ab", job_min_nodes=1))
    hosts = fleet("abc", job_min_nodes=1, host_vars={"b": {"job_procs": 2}})

    with pytest.raises(WiretrainError, match="only if the others keep their job_procs"):
        succession.decide(planned(hosts, surveys), hosts.settings, surveys)


def test_a_setting_that_another_makes_pointless_is_named():
    given = {"job_powersgd_rank": 4, "job_recovery_timeout": 60, "job_max_restarts": 1}

    assert list(recovery.without_effect(settings(**given), given.__contains__)) == [
        "job_powersgd_rank has no effect without job_compression=powersgd."
    ]
