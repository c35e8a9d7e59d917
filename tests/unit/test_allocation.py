"""Which hosts a job gets, and what a run does about the jobs that are there."""

from random import Random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.allocation import allocate
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import (
    launch,
    placement,
    succession,
    tenants,
)
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.run import control

from . import factories

ORIGIN = launch.Origin(code="code", started_by="bo@desk", folder="here:/", commit=None, token="t")


def resources(count, kinds="xxxx", costs=None, favoured=""):
    hosts = list("abcdefgh"[: len(kinds)])
    links = {host: {} for host in hosts}
    for (one, other), cost in (costs or {}).items():
        links[one][other] = links[other][one] = cost
    kinds = dict(zip(hosts, kinds, strict=True))
    return {"hosts": hosts, "count": count, "kinds": kinds, "costs": links, "unknown_cost": 5} | {
        "favoured": list(favoured)
    }


@pytest.mark.parametrize(
    ("wanted", "free", "hosts"),
    [
        (resources(2, "xyzy", {"ab": 0}), "abcd", "bd"),
        (resources(2, costs={"ab": 9, "cd": 1}), "abcd", "cd"),
        (resources(3, costs={"ab": 0, "ac": 0, "bc": 100, "bd": 2, "ad": 2}), "abcd", "abd"),
        (resources(2, favoured="cd"), "abcd", "cd"),
        (resources(2, "xyxy"), "ab", "ab"),
        (resources(3), "ab", None),
        (resources(None), "abc", None),
    ],
    ids=[
        "equal GPUs",
        "best link",
        "best worst link",
        "checkpoint",
        "unequal if need be",
        "too few",
        "not all",
    ],
)
def test_allocation(wanted, free, hosts):
    assert allocate(wanted, free) == (hosts and list(hosts))


def test_a_job_gets_just_so_many_free_hosts_whenever_there_are():
    random = Random(0)
    for _ in range(500):
        costs = {"".join(random.sample("abcdefgh", 2)): random.randrange(9) for _ in range(12)}
        count, free = random.randint(1, 8), random.sample("abcdefgh", random.randint(0, 8))

        hosts = allocate(resources(count, random.choices("xy", k=8), costs), free)

        assert hosts is None if len(free) < count else len(set(hosts) & set(free)) == len(hosts) == count


def beside_a_job(**variables):
    fleet = factories.fleet("abcd", job_name="mine", **variables)
    surveys = factories.provisioned(fleet)
    for host in "ab":
        surveys[host]["job"] = factories.job("ab", name="theirs")
    return fleet, surveys


def action(part, surveys):
    return succession.decide(launch.plan_launch(part, surveys, [], ORIGIN), part.settings, surveys)[0]


def test_a_number_takes_free_hosts_and_ranks_them_from_zero():
    fleet, surveys = beside_a_job(job_hosts=2)
    part = placement.by_number(fleet, surveys, 2, None)

    planned = launch.plan_launch(part, surveys, [], ORIGIN)

    assert {host: node["node_rank"] for host, node in planned["nodes"].items()} == {"c": 0, "d": 1}
    assert (planned["leader"], planned["apart"], action(part, surveys)) == ("c", True, "launch")


def test_busy_hosts_are_refused_with_their_job_and_its_owner():
    fleet, surveys = beside_a_job()
    held = "'theirs' .* by ada@laptop. is running on a, b"

    with pytest.raises(WiretrainError, match=held):
        action(fleet, surveys)
    with pytest.raises(WiretrainError, match=held):
        placement.by_number(fleet, surveys, 3, None)


def test_or_waited_for():
    assert action(*beside_a_job(job_queue=True)) == "queue"


def test_a_job_that_loses_one_host_to_another_is_stopped_on_all():
    fleet, surveys = beside_a_job(job_replace=True)
    planned = launch.plan_launch(placement.matching(fleet, "bc"), surveys, [], ORIGIN)

    assert list(succession.displaced(planned, surveys, None)) == ["a", "b"]


def test_an_elastic_job_that_has_lost_a_host_keeps_the_others():
    fleet = factories.fleet("abcd", job_hosts=2, job_min_nodes=1)
    surveys = factories.provisioned(fleet)
    surveys["d"]["job"] = factories.job("dc")

    assert list(placement.by_number(fleet, surveys, 2, surveys["d"]["job"]).hosts) == ["a", "d"]


def waiting(name):
    entry = {"name": name, "launch": "0009-q", "number": 9, "scheduler": "a", "hosts": ["a", "b"]}
    return entry | {"count": None, "started_by": "bo@desk"}


def stopped(surveys, fleet, *, is_named):
    run = SimpleNamespace(available=surveys, fleet=fleet, is_set=lambda _: is_named, console=Mock())
    run.folder = "here:/"
    return control.stop(run, None, None)["launches"]


def test_a_stop_takes_the_users_own_queued_job_and_not_the_one_that_runs():
    fleet, surveys = beside_a_job()
    surveys["a"]["queue"] = [waiting("mine")]

    assert stopped(surveys, fleet, is_named=True) == ["0009-q"]


def test_a_stop_leaves_a_job_alone_whose_node_is_restarting():
    fleet, surveys = beside_a_job()
    surveys["c"]["job"] = factories.job("c", name="third", launch="0002-c", state="unknown")

    assert stopped(surveys, fleet, is_named=False) == ["0001-abcdef"]


def test_a_job_that_was_only_half_handed_out_does_not_count_as_queued():
    _, surveys = beside_a_job()
    surveys["a"]["queue"] = [waiting("mine")]

    with pytest.raises(WiretrainError, match="has not reached b"):
        tenants.require_whole(waiting("mine"), resources(None, "xx"), surveys)


def test_a_queued_jobs_addresses_are_not_changed():
    surveys = factories.provisioned(factories.fleet("ab"))
    surveys["a"]["queue"] = [waiting("mine")]

    with pytest.raises(WiretrainError, match="would end the queued job 'mine'"):
        factories.table(factories.fleet("ab", host_vars={"b": {"mesh_port": 5000}}), surveys)
