"""The leader's state machine, and the search for the first failure."""

import json
import signal

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from wiretrain_node.control.leader import Leader
from wiretrain_node.control.restart_world import RestartWorld
from wiretrain_node.health.postmortem import Trail

from .factories import job

TRACEBACK = "Traceback (most recent call last):"
PEER_TIMEOUT = 20


def seats(hosts):
    return {
        host: {"address": f"10.0.0.{rank}", "node_rank": rank, "first_rank": rank, "procs": 1}
        for rank, host in enumerate(hosts)
    }


class Scene:
    def __init__(self, *, restarts=0, **settings):
        self.launch = {
            "nodes": seats("abc"),
            "leader": "a",
            "rendezvous": "c10d",
            "rdzv_endpoint": None,
            "min_nodes": None,
            "timeout": None,
            "join_timeout": 90,
            "peer_timeout": PEER_TIMEOUT,
            "recovery_timeout": 600,
            "stop_grace": 30,
        } | settings
        self.leader = Leader(
            self.launch,
            job(state="starting", attempt=0, restarts_left=restarts, leader=self.launch["leader"]),
            RestartWorld,
            0,
            clock=0,
        )

    def at(self, now, phase, hosts="abc", **fields):
        for host in hosts:
            quiet = {
                "at_store": True,
                "stop": None,
                "suspect": None,
                "unreached": [],
                "cut": [],
                "clock": now,
            }
            report = {"host": host, "phase": phase, "attempt": self.leader.verdict["attempt"], **quiet}
            self.leader.hear(report | fields, now)
        for _ in range(2):  # What the leader decides, these hosts store at once.
            support = {"term": 0, "stamp": now, "revision": self.leader.verdict["revision"], "vote": 0}
            for host in hosts:
                self.leader.quorum.hear(host, support, now)
            verdict = self.leader.decide(now)
        return verdict

    def running(self):
        self.at(0, "ready")
        assert self.at(1, "running")["state"] == "running"
        return self


def suspect(host, lines, status=1, *, at=0, signalled=False):
    trail = Trail()
    trail.extend(lines, at)
    trail.end(status, at, signalled=signalled)
    return trail.suspect(host=host, name="rank", rank=0)


def test_the_deadline_for_joining_starts_after_the_setup():
    job = Scene()
    for now in range(0, 7200, 4):
        job.at(now, "preparing", "c")
        verdict = job.at(now, "ready", "ab")
    assert (verdict["attempt"], verdict["ending"], verdict["detail"]) == (0, False, "preparing on c")
    assert job.at(7200, "ready")["attempt"] == 1
    assert not job.at(7250, "joining")["ending"]


def test_success_needs_every_node_and_a_finished_node_may_leave():
    job = Scene().running()
    job.at(2, "finished", "c")
    for now in range(2, 200, 10):
        assert job.at(now, "running", "ab")["state"] == "running"
    assert job.at(200, "finished", "ab")["state"] == "succeeded"


def test_a_node_that_never_reports_is_named_within_two_minutes_or_left_out():
    fixed, elastic = Scene(), Scene(min_nodes=2)
    for now in range(0, 100, 10):
        assert fixed.at(now, "ready", "ab")["attempt"] == elastic.at(now, "ready", "ab")["attempt"] == 0
    verdict = fixed.at(91, "ready", "ab")
    assert (verdict["state"], verdict["failure"]["host"]) == ("failed", "c")
    assert list(elastic.at(91, "ready", "ab")["nodes"]) == ["a", "b"]


def test_a_failed_setup_is_not_retried():
    verdict = Scene(restarts=3).at(0, "unfit", "b", suspect=suspect("b", ["no such file"]))
    assert (verdict["state"], verdict["failure"]["host"]) == ("failed", "b")


@pytest.mark.parametrize(("away", "named"), [("b", "b"), ("abc", "a")])
def test_the_node_that_misses_the_rendezvous_is_named(away, named):
    job = Scene()
    job.at(0, "ready")
    job.at(88, "joining")
    job.at(89, "joining", away, at_store=False)
    assert job.at(91, "joining", ())["detail"].startswith(f"{named}: never joined")


def test_a_short_outage_is_no_loss_but_a_long_one_is():
    job = Scene().running()
    assert job.at(20, "running", "ab")["grace"] is None
    assert job.at(22, "running", "ab")["detail"].startswith("c: silent for 20 s")
    assert job.at(23, "ready", "ab")["failure"]["host"] == "c"


def test_a_stop_is_final_only_when_the_workers_are_gone_and_is_no_failure():
    job = Scene(restarts=3).running()
    verdict = job.at(6, "running", stop={"launch": "0001", "reason": "on request"})
    assert (verdict["ending"], verdict["state"]) == (True, "running")
    verdict = job.at(7, "ready", suspect=suspect("a", [TRACEBACK]))
    assert (verdict["state"], verdict["failure"]) == ("stopped", None)


def test_the_earliest_failure_wins_whatever_the_nodes_clocks_say():
    job = Scene().running()
    job.at(9, "running")
    job.at(10, "ready", "a", suspect=suspect("a", [TRACEBACK, "late"], at=9))
    job.at(10, "ready", "b", suspect=suspect("b", [TRACEBACK, "early"], at=5008), clock=5010)
    assert job.at(10, "ready", "c")["failure"]["output"].endswith("early")


def test_a_cause_beats_the_errors_that_it_causes_even_if_it_is_seen_later():
    job = Scene().running()
    job.at(2, "ready", "a", suspect=suspect("a", [TRACEBACK, "RuntimeError: Connection closed by peer"]))
    job.at(3, "ready", "b", suspect=suspect("b", ["step 1"], -signal.SIGKILL, at=2))
    failure = job.at(3, "ready", "c")["failure"]
    assert failure["host"] == "b"
    assert "memory runs out" in failure["message"]


def test_a_failure_is_remembered_although_its_node_starts_afresh():
    job = Scene().running()
    job.at(2, "stopping", "b", suspect=suspect("b", [TRACEBACK]))
    assert job.at(3, "ready", attempt=0)["failure"]["host"] == "b"


def test_a_fixed_world_waits_for_a_lost_node_up_to_the_limit():
    job = Scene(restarts=1).running()
    for now in range(22, 620, 4):
        verdict = job.at(now, "ready", "ab")
    assert (verdict["state"], verdict["attempt"], verdict["detail"]) == ("restarting", 1, "waiting for c")
    assert job.at(623, "ready", "ab")["detail"].startswith("c: lost, and not back in 600 s")


def test_a_pair_without_a_path_costs_one_of_its_ends():
    job = Scene(restarts=1, min_nodes=2).running()
    assert job.at(2, "running", "b", unreached=["c"])["grace"] is None
    job.at(3, "running", "b", unreached=["c"], cut=["c"])
    job.at(4, "ready", "b", unreached=["c"])
    verdict = job.at(4, "ready", "ac")
    assert verdict["restarts"][0]["cause"].startswith("b: no path to c")
    assert list(verdict["nodes"]) == ["a", "b"]


def test_a_newcomer_takes_its_place_in_the_order_and_costs_no_restart():
    job = Scene(min_nodes=1).running()
    job.launch["nodes"] = seats("adbc")
    for now in range(2, 7):
        job.at(now, "running")
        verdict = job.at(now, "ready", "d", attempt=0)
    assert (verdict["grace"], verdict["ending"]) == (30, False)
    verdict = job.at(7, "ready")
    assert (world.trainers(verdict["nodes"]), verdict["restarts_left"]) == (list("adbc"), 0)


def test_a_leader_that_is_left_alone_begins_no_attempt_and_names_the_missing_majority():
    job = Scene(restarts=1, min_nodes=1).running()

    for now in range(22, 620, 4):
        verdict = job.at(now, "ready", "a")

    assert (verdict["attempt"], verdict["restarts"][0]["cause"][:21]) == (1, "b, c: silent for 20 s")
    assert job.at(630, "ready", "a")["failure"]["reason"] == "no_majority"


def test_hosts_that_are_lost_one_at_a_time_leave_the_last_one_training():
    job = Scene(restarts=2, min_nodes=1).running()

    for now in range(2, 90):
        hosts = "ab" if now < 45 else "a"
        verdict = job.at(now, "running" if job.leader.verdict["grace"] is None else "ready", hosts)

    assert (list(verdict["nodes"]), verdict["voters"], verdict["state"]) == (["a"], [["a"]], "running")


def test_a_leader_whose_own_node_is_unfit_resigns_where_the_others_can_go_on():
    job = Scene(restarts=1, min_nodes=2).running()

    for now in range(2, 8):
        job.at(now, "unfit", "a", suspect=suspect("a", ["CUDA does not work"]))
        verdict = job.at(now, "ready", "bc")

    assert (job.leader.resigns, verdict["ending"]) == (True, False)


def test_an_unfit_leader_waits_for_a_slow_node_before_it_resigns():
    job = Scene(restarts=1, min_nodes=2).running()

    for now in range(2, 16):
        job.at(now, "unfit", "a", suspect=suspect("a", ["CUDA does not work"]))
        job.at(now, "ready", "b")
        verdict = job.at(now, "preparing" if 3 < now < 9 else "ready", "c")

    assert (job.leader.resigns, verdict["ending"]) == (True, False)


@pytest.mark.parametrize(("min_nodes", "reason"), [(2, "no_majority"), (None, "silent")])
def test_a_leader_that_gives_up_says_whether_the_others_may_have_gone_on(min_nodes, reason):
    job = Scene(restarts=1, min_nodes=min_nodes).running()

    for now in range(22, 640, 4):
        verdict = job.at(now, "ready", "a")

    assert (verdict["state"], verdict["reason"]) == ("failed", reason)


class Counted(str):
    """A host's name that counts how often it is compared."""

    comparisons = 0
    __hash__ = str.__hash__

    def __eq__(self, other):
        Counted.comparisons += 1
        return str.__eq__(self, other)


def test_a_decision_takes_a_few_looks_at_each_node():
    hosts = [Counted(f"gpu-{number}.example") for number in range(500)]
    job = Scene(nodes=seats(hosts), leader=hosts[0], min_nodes=1)
    job.at(0, "ready", hosts[:-1])
    Counted.comparisons = 0

    assert job.at(1, "ready", hosts[-1:], unreached=hosts[1:3])["attempt"] == 0
    assert Counted.comparisons < 10 * len(hosts)


def test_the_verdict_of_the_largest_fleet_stays_below_a_megabyte_after_any_number_of_restarts():
    hosts = [f"gpu-{number}.rack.site.example" for number in range(2000)]
    past = [{"attempt": n, "at": 0, "cause": "a failure", "members": hosts} for n in range(2, 102)]
    job_ = Scene(nodes=seats(hosts), leader=hosts[0])
    job_.leader.verdict["restarts"] = past

    verdict = job_.at(0, "ready", hosts)

    assert len(verdict["restarts"][-1]["members"]) == len(hosts)
    assert len(json.dumps(verdict)) < 1 << 20
