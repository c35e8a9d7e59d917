"""Who leads a job with islands once its leader is lost, and whose record then counts."""

import pytest

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.tenants import best_record
from wiretrain_node.launch.election import TURN_SECONDS, IslandFollower
from wiretrain_node.launch.verdicts import first_record, updated, verdict_of

LOST = 30
NODES = {
    host: {"address": host, "alias": host, "node_rank": rank, "first_rank": rank, "procs": 1}
    for rank, host in enumerate("abcde")
}
LAUNCH = {
    **dict.fromkeys(("id", "name", "identity", "terms", "started_by", "commit"), "test"),
    "number": 1,
    "nodes": NODES,
    "leader": "a",
    "max_restarts": 3,
    "peer_timeout": 20,
    "recovery_timeout": 600,
    "join_timeout": 90,
}
FIRST = first_record({"launch": LAUNCH, "issued": "once"}, time_of_day=0)


def verdict(present="abcde", **changes):
    running = {"state": "running", "attempt": 1, "nodes": NODES, "lives": dict.fromkeys(NODES, 1)}
    return verdict_of(FIRST) | running | {"present": list(present)} | changes


def follower(host, heard, at=0):
    each = IslandFollower(LAUNCH, host, FIRST, 0)
    each.hear(heard, asked_at=at)
    return each


def canvass(asker, others, at=LOST):
    return asker.weigh({each._host: each.stance(at) for each in others}, at)


def office(leader, term=1):
    return {"term": term, "leader": leader, "address": leader}


@pytest.mark.parametrize(
    ("present", "together", "takes_over"),
    [
        ("abcde", "bcd", True),
        ("abcde", "bc", False),
        ("abcd", "bc", False),
        ("abc", "bc", True),
        ("ab", "b", False),
    ],
)
def test_only_most_of_those_that_were_present_choose_another_leader(present, together, takes_over):
    first, *others = (follower(host, verdict(present)) for host in together)

    canvass(first, others)

    assert first.leader == ("b" if takes_over else "a")


def test_no_one_takes_over_while_the_leader_answers():
    b, c = (follower(host, verdict("abc")) for host in "bc")

    assert canvass(b, [c, follower("a", verdict("abc"), at=LOST)]) is None


def test_the_next_in_line_waits_for_its_turn():
    b, c = (follower(host, verdict("abc")) for host in "bc")

    assert canvass(c, [b]) is None
    assert canvass(c, [b], at=LOST + TURN_SECONDS)["office"] == office("c")


def test_an_old_leader_follows_the_new_one_and_its_late_word_counts_for_nothing():
    a, c = follower("a", verdict(), at=LOST), follower("c", verdict(office=office("b")), at=LOST)

    canvass(a, [c])

    assert (a.leader, a.heeds(verdict())) == ("b", False)


def test_a_stop_that_only_the_old_leader_was_told_of_reaches_the_new_one():
    a = follower("a", verdict(state="stopped", ending=True, detail="stopped on request"))
    b = follower("b", verdict(office=office("b")))

    canvass(b, [a])

    assert b.report(LOST, unreached=[], cut=[])["stop"] == "stopped on request"


def test_the_success_of_a_leader_that_was_cut_off_is_not_believed():
    alone = updated(FIRST, verdict(state="succeeded", result="a"))
    others = updated(FIRST, verdict(office=office("b")))

    assert best_record({"a": alone, "c": others}) == others
    assert others["leader"] == "b"
