"""The simulation is worth something only if it finds bugs, so these tests put some in."""

import pytest

from wiretrain_node.checkpoints import choices, doubts, rules
from wiretrain_node.checkpoints.watcher import Watcher
from wiretrain_node.control import election, updates
from wiretrain_node.control.follower import Follower
from wiretrain_node.control.job import Job
from wiretrain_node.control.leader import Leader
from wiretrain_node.control.quorum import Quorum
from wiretrain_node.control.rounds import RoundCoordinator
from wiretrain_node.health import stalls
from wiretrain_node.patches.islands.replica import Replica
from wiretrain_node.queue.holder import Holder

from .checks import Violation
from .kinds import KINDS
from .schedule import Schedule

SEEDS = 2000
# These take long to find, so a seed that has shown each is tried first.
HINTS = {"_may_train": [2237], "_has_saved": [1345], "of_workers": [968], "_awaits_another": [557]}
BUGS = {
    "the leader does not wait for a lost node to stop": (Leader, "_may_train", False, "two groups train"),
    "a follower keeps its lease for ever": (Follower, "_has_lease", True, "two groups train|neither ends"),
    "an attempt begins before it is on disk": (Job, "_has_saved", True, "two groups train"),
    "a thawed leader does not know that it was away": (Leader, "note_pause", None, "healthy host is blamed"),
    "any number of votes elects a leader": (election, "can_elect", True, "two groups train|two leaders"),
    "a leader needs no majority": (Quorum, "_reached_by_half", 1e18, "two groups train|minority records"),
    "steps prove nothing": (choices, "any_steps", False, "checkpoint is unusable"),
    "rank 0 renames only its own files": (rules.SharedDisk, "move", None, "checkpoint is unusable"),
    "a lost host has had no part in a save": (doubts, "of_lost_hosts", (), "checkpoint is unusable"),
    "without steps, every save is whole": (choices.Candidate, "objection", None, "checkpoint is unusable"),
}


@pytest.mark.parametrize(("owner", "rule", "answer", "finding"), BUGS.values(), ids=BUGS)
def test_a_broken_rule_is_found(monkeypatch, owner, rule, answer, finding):
    monkeypatch.setattr(owner, rule, lambda *_, **__: answer)

    with pytest.raises(Violation, match=finding):
        all(Schedule(seed).play() for seed in [*HINTS.get(rule, []), *range(SEEDS)])


OTHER_BUGS = {
    "no worker waits for another": ("crowd", Watcher, "_awaits_another", False, "has followed is lost"),
    "one rank's file stands for all": ("crowd", doubts, "of_workers", (), "checkpoint is unusable"),
    "no leader is elected": ("loss", election.Election, "advance", None, "lost host stops"),
    "a dead launch blocks the queue": ("queue", Holder, "_blocks", True, "waits for ever"),
    "no update is an outlier": ("islands", updates, "outliers", [], "an outlier is"),
    "no round is committed": ("islands", RoundCoordinator, "_conclude", None, "never used|before any round"),
    "an island is never behind": ("islands", Replica, "_is_behind", False, "diverged"),
    "no one takes over": ("islands", election.Election, "advance", None, "lost host stops"),
    "no stall is noticed": ("sickness", stalls, "in_training", None, "neither ends"),
}


@pytest.mark.parametrize(("kind", "owner", "rule", "answer", "finding"), OTHER_BUGS.values(), ids=OTHER_BUGS)
def test_so_is_one_of_another_kind(monkeypatch, kind, owner, rule, answer, finding):
    monkeypatch.setattr(owner, rule, lambda *_, **__: answer)

    with pytest.raises(Violation, match=finding):
        all(KINDS[kind](seed).play() is not None for seed in [*HINTS.get(rule, []), *range(SEEDS)])
