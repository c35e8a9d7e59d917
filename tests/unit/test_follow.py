"""For how long an attached run waits for a host that does not answer."""

from types import SimpleNamespace

import pytest

from ansible_collections.wiretrain.fleet.plugins.action import follow
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.adapter.action import Unreachable
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.run.record import Record

from . import factories

AWAY_SECONDS = 10 * follow.RECONNECT_SECONDS


class StandInAction(follow.ActionModule):
    host = record = None

    def __init__(self, folder):
        self.record, self.now = Record(folder), 0

    def sleep(self, seconds):
        self.now += seconds

    def call(self, *_, **__):
        if self.now < AWAY_SECONDS:
            raise Unreachable("no route")
        return {"job": factories.job(state="running")}


@pytest.fixture
def action(tmp_path, monkeypatch):
    found = StandInAction(tmp_path)
    monkeypatch.setattr(follow, "time", SimpleNamespace(monotonic=lambda: found.now, sleep=found.sleep))
    return found


def test_a_host_is_awaited_while_the_job_goes_on_elsewhere(action):
    action.record.job_seen.write(None)

    assert action._ask(dict, {"wait": 1}, follow.RECONNECT_SECONDS)["job"]["state"] == "running"


def test_it_is_given_up_once_no_host_shows_the_job(action):
    with pytest.raises(Unreachable):
        action._ask(dict, {"wait": 1}, follow.RECONNECT_SECONDS)

    assert follow.RECONNECT_SECONDS < action.now < AWAY_SECONDS
