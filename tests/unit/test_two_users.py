"""Whatever two users do under one name, neither gets the other's work or loses their own."""

import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError

from .shared_fleet import CHECKPOINT, Fleet, texts_in

USERS, NAMES = st.sampled_from(["ada", "bob"]), st.sampled_from(["default", "default", "other"])


class TwoUsers(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self._folder, self._patches = tempfile.TemporaryDirectory(dir="/dev/shm"), pytest.MonkeyPatch()
        self.fleet = Fleet(Path(self._folder.name), self._patches)
        self.users = {name: self.fleet.user(name) for name in ("ada", "bob")}
        self.launches, self.succeeded = {}, set()
        self.data, self.data_owner = {}, None
        for user in self.users:  # A folder that has launched nothing may take over anyone's job.
            for name in ("default", "other"):
                self.launch(user, name, "first", "a", False, "auto")
                self.end("succeeded")

    @rule(
        user=USERS,
        name=NAMES,
        rate=st.sampled_from("12"),
        hosts=st.sampled_from(["a", "b", "a,b"]),
        queued=st.booleans(),
        resume=st.sampled_from(["auto", "auto", "never", "rerun"]),
    )
    def launch(self, user, name, rate, hosts, queued, resume):
        before = self.fleet.unfinished()
        given = {"job_rerun": True} if resume == "rerun" else {"job_resume": resume}
        with suppress(WiretrainError):
            launch = self.users[user].train(rate, job_name=name, job_hosts=hosts, job_queue=queued, **given)
            self.launches[launch] = f"{user} {rate}", self.data
        assert before.keys() <= self.fleet.unfinished().keys()

    @rule(state=st.sampled_from(["succeeded", "succeeded", "failed"]))
    def end(self, state):
        if launch := next(
            (node.record["launch"] for node in self.fleet.nodes.values() if node.is_busy), None
        ):
            self.fleet.end(state, launch)
            self.succeeded.update([launch] if state == "succeeded" else [])
        self.fleet.advance_queue()

    @rule(user=USERS, name=st.none() | NAMES)
    def stop(self, user, name):
        before = self.fleet.unfinished()
        with suppress(WiretrainError):
            self.users[user].stop(name)
        stopped = before.keys() - self.fleet.unfinished().keys()
        assert all(
            before[each] == self.users[user].origin and each in self.users[user].said for each in stopped
        )
        assert name or len(stopped) <= 1

    @rule(user=USERS, text=st.sampled_from("xyz"))
    def push(self, user, text):
        if self.data_owner in (None, user):
            self.users[user].push({"text": text, "same": user})
            self.data, self.data_owner = {"data/text": text, "data/same": user}, user
        else:
            with pytest.raises(WiretrainError, match="would replace it"):
                self.users[user].push({"text": text})

    @rule(user=USERS)
    def fetch(self, user):
        with suppress(WiretrainError):
            self.users[user].fetch()

    @rule(user=USERS)
    def clean(self, user):
        self.users[user].clean()

    @invariant()
    def a_job_has_only_its_own_checkpoint_and_the_data_that_it_was_launched_with(self):
        for node in self.fleet.nodes.values():
            for launch, (output, data) in node.found.items():
                tag, launched_with = self.launches[launch]
                assert output.get(CHECKPOINT, tag) == tag
                assert data.items() >= launched_with.items()
            if node.is_busy:
                assert texts_in(node.data.datasets).items() >= node.found[node.record["launch"]][1].items()

    @invariant()
    def no_one_has_fetched_the_others_results(self):
        for name, user in self.users.items():
            assert all(text.startswith(name) for text in user.fetched().values())

    def teardown(self):
        try:
            for name, user in self.users.items():
                self.fetch(name)
                own = (each for each in self.succeeded if self.launches[each][0].startswith(name))
                assert {f"{self.launches[each][0]} in {each}" for each in own} == set(user.fetched().values())
        finally:
            self._patches.undo()
            self._folder.cleanup()


TestTwoUsers = TwoUsers.TestCase
TestTwoUsers.settings = settings(
    max_examples=20,
    stateful_step_count=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
