"""The lease, and what a node does without one."""

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import OTHER_RELEASE
from wiretrain_node.control.follower import Follower
from wiretrain_node.control.verdicts import SHORT_GRACE_SECONDS, verdict_of

from .factories import job

LEASE, PATIENCE, GRACE = 20, 600, 30


def training(*, restarts=1, min_nodes=None):
    """Node b, which began attempt 1 on a lease from time 0."""
    launch = {
        "id": "0001",
        "leader": "a",
        "nodes": {"a": {"address": "a"}},
        "min_nodes": min_nodes,
        "join_timeout": 90,
        "peer_timeout": LEASE,
        "recovery_timeout": PATIENCE,
        "stop_grace": GRACE,
    }
    follower = Follower(launch, "b", job(state="starting", attempt=0), 0)
    verdict = verdict_of(job(restarts_left=restarts, nodes={"b": {}})) | {"grace": None}
    follower.observe("ready")
    follower.hear({"verdict": verdict, "is_committed": True, "stamp": 0, "age": 0}, asked_at=0, now=0)
    assert follower.may_begin(verdict, LEASE)
    assert not follower.may_begin(verdict, LEASE + 1)
    follower.begin(1)
    follower.observe("running")
    return follower


def halt_at(follower, now):
    return follower.halt(follower.verdict(now), now)


def test_the_grace_counts_from_the_end_of_the_lease():
    follower = training()

    assert halt_at(follower, LEASE) is None
    assert halt_at(follower, LEASE + 1).grace == SHORT_GRACE_SECONDS - 1
    assert halt_at(follower, LEASE + 100).grace == 0


@pytest.mark.parametrize(("min_nodes", "grace"), [(None, GRACE), (1, SHORT_GRACE_SECONDS - 1)])
def test_a_node_that_gives_up_takes_its_time_only_if_no_attempt_can_follow(min_nodes, grace):
    assert halt_at(training(restarts=0, min_nodes=min_nodes), LEASE + 1).grace == grace


def test_a_lease_is_as_much_shorter_as_the_leaders_majority_is_old():
    follower = training()

    follower.hear({"verdict": None, "is_committed": True, "stamp": 0, "age": 15}, asked_at=18, now=18)

    assert halt_at(follower, 3 + LEASE) is None
    assert halt_at(follower, 4 + LEASE).why["failure"]["reason"] == "lease_expired"


def test_an_attempt_begins_only_once_a_majority_has_stored_it():
    follower = training()
    follower.observe("ready")
    lease = {"verdict": follower.heard | {"attempt": 2}, "is_committed": False, "stamp": 0, "age": 0}

    follower.hear(lease, asked_at=1, now=1)
    assert not follower.may_begin(follower.verdict(1), 1)
    follower.hear(lease | {"verdict": None, "is_committed": True}, asked_at=2, now=2)
    assert follower.may_begin(follower.verdict(2), 2)


def test_it_waits_for_the_leader_and_then_names_it():
    follower = training()

    assert follower.verdict(LEASE + PATIENCE)["state"] == "restarting"
    assert follower.verdict(LEASE + PATIENCE + 1)["detail"].startswith("a: silent for 620 s")


def test_time_in_which_it_stood_still_is_not_held_against_the_leader():
    follower, restartable = training(restarts=0), training()

    follower.note_pause(1000)
    restartable.note_pause(1000)

    assert follower.verdict(1000)["failure"] is None
    assert halt_at(restartable, 1000).grace == 0


def test_a_leader_of_another_protocol_is_named_as_such():
    follower = training(restarts=0)

    follower.hear_refusal(OTHER_RELEASE)

    assert (
        follower.verdict(LEASE + 1)["detail"] == f"a: has refused the reports of b for 20 s: {OTHER_RELEASE}"
    )
