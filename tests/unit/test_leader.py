"""The leader's state machine, and the search for the first failure."""

import signal

import pytest

from wiretrain_node.leader import Leader
from wiretrain_node.postmortem import Trail

HOSTS = ("a", "b", "c")
TRACEBACK = "Traceback (most recent call last):"


class Simulation:
    def __init__(self, **settings):
        nodes = {host: {"procs": 1} for host in HOSTS}
        defaults = {"leader": "a", "world_size": 3, "timeout": None, "join_timeout": 90, "peer_timeout": 60}
        self.leader = Leader({"nodes": nodes, **defaults, **settings}, 0)

    def at(self, now, phase, hosts=HOSTS, **fields):
        for host in hosts:
            report = {
                "host": host,
                "phase": phase,
                "at_store": True,
                "stop": None,
                "suspect": None,
                "clock": now,
            }
            self.leader.hear(report | fields, now)
        return self.leader.decide(now)

    def running(self):
        self.at(0, "ready")
        assert self.at(1, "running")["state"] == "running"
        return self


def suspect(host, lines, status=1, *, at=1, signalled=False):
    trail = Trail()
    trail.extend(lines, at)
    trail.end(status, at + 0.5, signalled=signalled)
    return trail.suspect(host=host, name="rank 0", rank=0)


def test_no_attempt_starts_and_no_deadline_runs_until_all_are_prepared():
    job = Simulation()
    for now in range(0, 7200, 30):
        job.at(now, "ready", "ab")
        verdict = job.at(now, "preparing", "c")
    assert (verdict["attempt"], verdict["ending"], verdict["detail"]) == (0, False, "preparing on c")
    assert job.at(7200, "ready")["attempt"] == 1
    assert not job.at(7250, "joining")["ending"]


def test_success_needs_every_node_and_a_finished_node_may_leave():
    job = Simulation().running()
    job.at(2, "done", "c")
    for now in range(2, 200, 10):
        assert job.at(now, "running", "ab")["state"] == "running"
    assert job.at(200, "done", "ab")["state"] == "succeeded"


def test_a_node_that_never_reports_is_named_within_two_minutes():
    job = Simulation()
    for now in range(0, 100, 10):
        assert not job.at(now, "ready", "ab")["ending"]
    job.at(91, "ready", "ab")
    verdict = job.at(92, "done", "ab")
    assert (verdict["state"], verdict["failure"]["host"]) == ("failed", "c")


@pytest.mark.parametrize(("away", "named"), [("b", "b"), ("abc", "a")])
def test_the_node_that_misses_the_rendezvous_is_named(away, named):
    job = Simulation()
    job.at(0, "ready")
    job.at(50, "joining")
    job.at(89, "joining", away, at_store=False)
    assert job.at(91, "joining", ())["detail"].startswith(f"{named}: never joined")


def test_a_short_outage_is_no_loss_but_a_long_one_is():
    job = Simulation().running()
    assert not job.at(55, "running", "ab")["ending"]
    assert job.at(62, "running", "ab")["detail"].startswith("c: silent for 60 s")


@pytest.mark.parametrize("cause", [{"stop": "on request"}, {}])
def test_a_stop_is_final_only_when_the_workers_are_gone_and_is_no_failure(cause):
    job = Simulation(timeout=None if cause else 5).running()
    verdict = job.at(6, "running", **cause)
    assert (verdict["ending"], verdict["state"]) == (True, "running")
    verdict = job.at(7, "done", suspect=suspect("a", [TRACEBACK]))
    assert (verdict["state"], verdict["failure"]) == ("stopped", None)


def test_the_earliest_failure_wins_whatever_the_nodes_clocks_say():
    job = Simulation().running()
    job.at(9, "running")
    job.at(10, "done", "a", suspect=suspect("a", [TRACEBACK, "late"], at=9))
    job.at(10, "done", "b", suspect=suspect("b", [TRACEBACK, "early"], at=5008), clock=5010)
    assert job.at(10, "done", "c")["failure"]["output"].endswith("early")


def test_a_cause_beats_the_errors_that_it_causes_even_if_it_is_seen_later():
    job = Simulation().running()
    job.at(2, "done", "a", suspect=suspect("a", [TRACEBACK, "RuntimeError: Connection closed by peer"]))
    job.at(3, "done", "b", suspect=suspect("b", ["step 1"], -signal.SIGKILL, at=2))
    failure = job.at(3, "done", "c", suspect=suspect("c", ["step 1"], -signal.SIGTERM, signalled=True))[
        "failure"
    ]
    assert failure["host"] == "b"
    assert "memory runs out" in failure["message"]
