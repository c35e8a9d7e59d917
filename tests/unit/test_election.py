"""Who leads a job with islands once its leader is lost, and whose record then counts."""

from types import SimpleNamespace

import pytest

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.tenants import best_record
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer import checkpoint
from wiretrain_node.control.election import OUTLIVED, TURN_SECONDS, IslandFollower
from wiretrain_node.control.job import Job
from wiretrain_node.control.restart_island import IslandLeader
from wiretrain_node.control.verdicts import first_record, updated, verdict_of
from wiretrain_node.patches.islands import duties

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
    "stop_grace": 30,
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


def test_a_success_stands_although_its_leader_is_lost_before_the_end():
    b = follower("b", verdict(ending=True, result="c", islands={"c": {"state": "finished"}}))

    assert [b.verdict(at)["state"] for at in (1, LOST)] == ["running", "succeeded"]


def successor(present):
    """b, which has led for some rounds."""
    launch = LAUNCH | {"islands": {"every": None, "lead": None}, "min_nodes": 1, "timeout": None}
    leader = IslandLeader(launch, updated(FIRST, verdict(present, office=office("b"))), 0, clock=0)
    head = {"term": 1, "round": 9, "ballot": "ninth", "credits": {}}
    facts = {"launch": "test", "host": "b", "life": 1, "model": "m", "batches": None, "progress": 1}
    leader.convene(duties.empty() | facts | {"head": head, "rests": False, "step_seconds": 1}, 0)
    return leader


def test_a_new_leader_counts_no_one_as_present_who_was_lost_before():
    assert successor("bcd").decide(1)["present"] == list("bcd")


@pytest.mark.parametrize(("term", "state"), [(0, "ended out of touch"), (1, "finished")])
def test_an_island_that_has_finished_under_the_old_leader_is_not_the_new_ones_result(term, state):
    leader, report = successor("bcd"), follower("a", verdict()).report(0, unreached=[], cut=[])

    leader.hear(report | {"phase": "finished", "attempt": 1, "activity": {"in_step": True, "term": term}}, 0)
    leader.decide(1)

    assert leader.standings()["a"]["state"] == state


def test_a_result_without_any_other_islands_work_says_so():
    leader, report = successor("bcd"), follower("c", verdict()).report(0, unreached=[], cut=[])

    leader.hear(report | {"phase": "finished", "attempt": 1, "activity": {"in_step": True, "term": 1}}, 0)

    assert leader.decide(1)["detail"].endswith("no round has brought it the work of another")


def test_a_finished_job_that_is_run_again_keeps_its_result():
    leader, report = successor("bcd"), follower("c", verdict()).report(0, unreached=[], cut=[])
    leader.launch |= {"follows_success": True, "islands": {"lead": "c"}}

    leader.hear(report | {"phase": "finished", "attempt": 1, "activity": {}}, 0)

    assert (leader.decide(1)["state"], leader.verdict["result"]) == ("succeeded", "c")


def test_an_old_leader_that_returns_after_the_end_stops_and_stops_no_other():
    node = SimpleNamespace(now=lambda: 0, time_of_day=lambda: 0, out_of_reach=lambda _: [])
    order = {"launch": LAUNCH | {"islands": {"lead": None}}, "host": "a", "issued": "once"}
    job = Job(order, updated(FIRST, verdict()), node, None)

    job.hear_of(
        "b", {"job": "another", "launch": "next", "last": "test", "last_number": 1, "ended_in_term": 1}
    )

    assert (job.heartbeat()["report"]["stop"], job.stance({"launch": "test"})["stop"]) == (OUTLIVED, None)


def test_the_results_checkpoint_ranks_by_launch_and_then_by_term():
    def rank(snapshot, **changes):
        job = updated(FIRST, verdict(**changes)) if changes else FIRST
        return checkpoint.rank({"job": job, "snapshot": snapshot}, "a")

    ranks = [
        rank([1, 5, 5]),
        rank([2, 1, 99], state="stopped", result="b"),
        rank([2, 1, 3], state="stopped", result="a"),
        rank([2, 1, 1], office=office("b")),
        rank([3, 1, 1]),
    ]

    assert ranks == sorted(ranks)
    assert rank([2, 1, 1], state="succeeded", result="b") is None
