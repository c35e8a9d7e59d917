"""Who leads a job once its leader is lost, when a leader has a majority, and whose record then counts."""

from types import SimpleNamespace

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Refused
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import placement
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.tenants import best_record
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer import checkpoint
from wiretrain_node.control.election import TURN_SECONDS, Election
from wiretrain_node.control.job import Job
from wiretrain_node.control.leader import Leader
from wiretrain_node.control.quorum import Quorum, next_voters
from wiretrain_node.control.restart_island import RestartIsland
from wiretrain_node.control.verdicts import first_record, updated, verdict_of
from wiretrain_node.patches.islands import replica

from . import factories

LEASE = 20
NODES = {
    host: {"address": host, "alias": host, "node_rank": rank, "first_rank": rank, "procs": 1}
    for rank, host in enumerate("abcde")
}
LAUNCH = {
    **dict.fromkeys(("id", "name", "identity", "terms", "started_by", "commit"), "test"),
    "number": 1,
    "nodes": NODES,
    "leader": "a",
    "min_nodes": 1,
    "timeout": None,
    "max_restarts": 3,
    "stop_grace": 30,
    "peer_timeout": LEASE,
    "recovery_timeout": 600,
    "join_timeout": 90,
}
FIRST = first_record({"launch": LAUNCH, "issued": "once"}, time_of_day=0)


def term(leader, number=1):
    return {"term": number, "leader": leader, "address": leader}


def record(voters="abcde", **changes):
    running = {"state": "running", "attempt": 1, "nodes": NODES, "lives": dict.fromkeys(NODES, 1)}
    return updated(FIRST, verdict_of(FIRST) | running | {"voters": [list(voters)], "revision": 1} | changes)


def voter(**changes):
    return {
        "term": term("a", 0),
        "revision": 1,
        "vote": None,
        "is_leaderless": True,
        "is_fit": True,
    } | changes


def vote_of(host, voters, peers, *, at=0, vote=None):
    election = Election(host, vote)
    for now in (0, at):
        for name, each in peers.items():
            election.hear(name, each, now)
        election.advance(voter(vote=vote), (0, 1), voters, NODES, now)
    return election.vote


@pytest.mark.parametrize(
    ("voters", "together", "stands"),
    [
        (["abcde"], "cd", True),
        (["abcde"], "c", False),
        (["abcd"], "c", False),
        (["abc"], "c", True),
        (["ab"], "", False),
        (["abc", "abcde"], "c", False),
    ],
)
def test_a_node_stands_only_where_most_of_the_voters_have_lost_the_leader(voters, together, stands):
    assert vote_of("b", voters, dict.fromkeys(together, voter())) == (term("b") if stands else None)


def test_no_one_stands_while_the_others_hear_the_leader():
    assert vote_of("b", ["abc"], dict.fromkeys("ac", voter(is_leaderless=False))) is None


def test_the_next_in_line_waits_for_its_turn_unless_the_first_is_unfit():
    assert vote_of("c", ["abc"], {"b": voter()}) is None
    assert vote_of("c", ["abc"], {"b": voter()}, at=TURN_SECONDS) == term("c")
    assert vote_of("c", ["abc"], {"b": voter(is_fit=False)}) == term("c")


def test_a_vote_goes_only_to_a_candidate_that_knows_as_much_and_only_once_in_a_term():
    assert vote_of("e", ["abcde"], {"b": voter(vote=term("b"))}) == term("b")
    assert vote_of("e", ["abcde"], {"b": voter(vote=term("b"), revision=0)}) is None
    assert vote_of("e", ["abcde"], {"b": voter(vote=term("b"))}, vote=term("c")) == term("c")


def test_a_candidate_wins_only_by_votes_that_are_stored():
    election = Election("b", term("b"))
    election.hear("c", voter(vote=term("b")), 0)

    assert election.advance(voter(vote=term("b")), (0, 1), ["abc"], NODES, 0) == term("b")
    assert election.advance(voter(), (0, 1), ["abc"], NODES, 0) is None


def support(**changes):
    return {"term": 0, "stamp": 0, "revision": 7, "vote": 0} | changes


def quorum(voters, supporters, **changes):
    found = Quorum("a", 0, lease_seconds=LEASE, now=0, clock=0)
    found.hear("a", support(), 0)
    for host in supporters:
        found.hear(host, support(**changes), 1)
    found.count(voters, 1)
    return found


@pytest.mark.parametrize(
    ("voters", "supporters", "holds"),
    [
        (["ab"], "", True),
        (["abc"], "", False),
        (["abc"], "c", True),
        (["abcd"], "c", True),
        (["abcde"], "c", False),
        (["abc", "ab"], "", False),
    ],
)
def test_a_leader_needs_half_of_the_voters(voters, supporters, holds):
    found = quorum(voters, supporters)

    assert (found.holds(1), found.committed) == (holds, 7 * holds)


@pytest.mark.parametrize(
    "changes", [{"vote": 1}, {"stamp": -5}], ids=["has voted since", "an earlier boot's"]
)
def test_support_that_is_out_of_date_counts_for_nothing(changes):
    assert not quorum(["abc"], "bc", **changes).holds(1)


def test_no_lease_outlasts_the_majority_that_stands_behind_it():
    found = quorum(["abcde"], "bc")
    found.hear("b", support(stamp=15), 16)
    found.count(["abcde"], 16)

    assert found.grant("b", support(), 16)[1] == 16
    assert (found.holds(LEASE), found.holds(LEASE + 1)) == (True, False)


def test_the_voters_change_by_way_of_both_lists():
    both = next_voters([list("abc")], list("ab"))

    assert (both, next_voters(both, list("a"))) == ([list("abc"), list("ab")], [list("ab")])


class StandInNode:
    def __init__(self, host, stored, **launch):
        self.clock, self.saved = 0, stored
        workers = SimpleNamespace(phase="ready", warning=None, notes=None, start=None)
        for name in ("prepare", "halt", "advance", "suspect", "activity", "pace", "close", "begin"):
            setattr(workers, name, lambda *_: None)
        launch = LAUNCH | {"islands": {"every": None, "lead": None}} | launch
        self.job = Job({"launch": launch, "host": host, "issued": "once"}, stored, self, workers)

    def now(self):
        return self.clock

    time_of_day = now

    def out_of_reach(self, _):
        return []

    def save(self, record):
        self.saved = record

    def run(self, seconds):
        for _ in range(seconds):
            self.clock += 1
            self.job.step()
        return self.saved


def lease(stored, **changes):
    fresh = {"digest": "new", "is_committed": True, "stamp": 0, "age": 0}
    return {"verdict": verdict_of(stored), **fresh} | changes


def test_an_old_leader_follows_the_new_one_and_its_late_word_counts_for_nothing():
    a, c = StandInNode("a", record()), StandInNode("c", record(office=term("b")))

    a.job.hear_poll("c", c.job.answer_poll())
    c.job.renew(c.job.heartbeat(), lease(record(detail="from a")))

    assert (a.run(1)["state"], a.job.leads, a.job.leaders_address) == ("running", False, "b")
    assert c.run(1)["detail"] != "from a"


def test_a_leader_without_a_majority_conducts_no_round_and_records_no_success():
    a = StandInNode("a", record(outcome="succeeded"))

    assert a.run(LEASE)["state"] == "running"
    with pytest.raises(Refused, match="no majority"):
        a.job.sync({"host": "a", "incarnation": 1})
    assert (a.run(600)["state"], a.saved["reason"]) == ("failed", "no_majority")


def test_a_leader_that_is_stuck_grants_no_more_leases():
    a, b = StandInNode("a", record()), StandInNode("b", record())
    a.run(1)
    assert a.job.answer(b.job.heartbeat())["verdict"]

    a.clock += LEASE + 1

    with pytest.raises(Refused, match="stuck"):
        a.job.answer(b.job.heartbeat())


def test_the_timeout_counts_from_the_launch_although_the_leader_has_joined_late():
    b = StandInNode("b", record(office=term("b")) | {"started_at": 0}, timeout=100)
    c = StandInNode("c", record(office=term("b")) | {"started_at": -95}, timeout=100)
    b.run(5), c.run(5)
    assert c.job.heartbeat()["report"]["stop"] is None

    c.run(1)
    b.job.answer(c.job.heartbeat())

    assert (b.run(8)["state"], b.saved["reason"]) == ("stopped", "timeout")


def test_a_run_goes_by_the_elected_leader_while_the_first_is_away():
    fleet = factories.fleet()
    ended = {"state": "succeeded", "office": term("b"), "leader": "b"}
    surveys = factories.with_job(factories.provisioned(fleet), **ended)
    assert placement.led(fleet, surveys).leader.name == "a"

    del surveys["a"]

    assert placement.led(fleet, surveys).leader.name == "b"


def test_a_stop_that_only_the_old_leader_was_told_of_reaches_the_new_one():
    b = StandInNode("b", record(office=term("b")))

    b.job.hear_poll("a", {"ended": record(state="stopped", detail="stopped on request")})

    assert (b.run(2)["state"], b.saved["detail"]) == ("stopped", "stopped on request")


def test_the_record_of_a_leader_that_was_cut_off_is_not_believed():
    alone, others = record(state="failed"), record(office=term("b"))

    assert best_record({"a": alone, "c": others}) == others
    assert others["leader"] == "b"


@pytest.mark.parametrize(("is_committed", "state"), [(True, "succeeded"), (False, "restarting")])
def test_a_success_stands_although_its_leader_is_lost_if_a_majority_has_it(is_committed, state):
    b = StandInNode("b", record())
    b.job.renew(b.job.heartbeat(), lease(record(outcome="succeeded"), is_committed=is_committed))

    assert [b.run(seconds)["state"] for seconds in (1, LEASE)] == ["running", state]


def test_a_node_that_returns_after_the_end_takes_a_leaders_word_and_not_a_followers():
    a, failed = StandInNode("a", record()), record(state="failed", office=term("b"))

    a.job.hear_poll("c", {"ended": failed})
    assert a.run(1)["state"] == "running"
    a.job.hear_poll("b", {"ended": failed})
    assert (a.run(1)["state"], a.saved["leader"], a.job.leads) == ("failed", "b", False)


def successor(credits="bc", **own):
    """b, which has led for some rounds."""
    launch = LAUNCH | {"islands": {"every": None, "lead": None}}
    leader = Leader(launch, record("bc", office=term("b")), RestartIsland, 0, clock=0)
    leader.note_election("a", 0)
    leader.decide(0)
    version = {"term": 1, "round": 9, "round_id": "ninth"}
    version["credits"] = {host: {"work": 1, "round": 9, "progress": 1} for host in credits}
    facts = {"host": "b", "incarnation": 1, "model": "m", "batches": None, "progress": 1, "step_seconds": 1}
    facts |= {"first_model": "m", "has_resumed": False, "is_ending": False, **own}
    leader.policy.sync(replica.empty() | facts | {"model_version": version, "rests": False}, 0)
    return leader


def finishes(leader, host, **activity):
    report = StandInNode(host, record()).job.heartbeat()["report"]
    leader.hear(report | {"phase": "finished", "activity": activity}, 0)
    return leader.decide(1)


def test_a_new_leader_counts_no_voter_that_was_lost_before():
    assert successor().decide(1)["voters"] == [list("bc")]


@pytest.mark.parametrize(("number", "state"), [(0, "ended out of touch"), (1, "finished")])
def test_an_island_that_has_finished_under_the_old_leader_is_not_the_new_ones_result(number, state):
    finishes(leader := successor(), "a", in_step=True, term=number)

    assert leader.policy.islands()["a"]["state"] == state


def test_an_island_without_any_other_islands_work_does_not_succeed():
    verdict = finishes(leader := successor(credits="c"), "c", in_step=True, term=1)

    assert leader.outcome == "failed"
    assert "its model is one host's" in verdict["detail"]


def test_unless_it_has_resumed_and_then_the_summary_says_so():
    verdict = finishes(successor(credits="b", has_resumed=True), "b", in_step=True, term=1)

    assert verdict["outcome"] == "succeeded"
    assert verdict["detail"].endswith("has brought it the work of another")


def test_a_finished_job_that_is_run_again_keeps_its_result():
    leader = successor()
    leader.launch |= {"follows_success": True, "islands": {"lead": "c"}}

    verdict = finishes(leader, "c")

    assert (verdict["outcome"], verdict["result"]) == ("succeeded", "c")


def test_the_results_checkpoint_ranks_by_launch_and_then_by_term():
    def rank(snapshot, **changes):
        return checkpoint.rank({"job": record(**changes) if changes else FIRST, "snapshot": snapshot}, "a")

    ranks = [
        rank([1, 5, 5]),
        rank([2, 1, 99], state="stopped", result="b"),
        rank([2, 1, 3], state="stopped", result="a"),
        rank([2, 1, 1], office=term("b")),
        rank([3, 1, 1]),
    ]

    assert ranks == sorted(ranks)
    assert rank([2, 1, 1], state="succeeded", result="b") is None
