"""A node changes release only while it is idle."""

import shutil
import zipfile
from pathlib import Path

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import StateDir
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import supervisor_client
from ansible_collections.wiretrain.fleet.plugins.module_utils.host.node import job_that_pins_release

RELEASED = Path(__file__).parents[1] / "fixtures/0.4.0"


@pytest.fixture
def state(tmp_path):
    """Of a node that is down, and whose last launch, 'plain', was running."""
    state = StateDir(tmp_path)
    state.queue.mkdir(parents=True)
    state.runtime.mkdir()
    zipfile.ZipFile(state.supervisor, "w").close()
    shutil.copy(RELEASED / "order.json", state.order.path)
    shutil.copy(RELEASED / "job.json", state.job.path)
    return state


@pytest.mark.parametrize("is_up", [True, False])
@pytest.mark.parametrize(
    ("changes", "pinned_by"),
    [
        ({"state": "running"}, "plain"),
        ({"state": "restarting"}, "plain"),
        ({"state": "failed"}, None),
        ({"state": "succeeded"}, None),
        ({"state": "succeeded", "launch": "an earlier one"}, "plain"),
    ],
)
def test_an_unfinished_launch_pins_the_release(state, monkeypatch, is_up, changes, pinned_by):
    job = state.job.require() | changes
    if is_up:
        monkeypatch.setattr(supervisor_client, "status", lambda _: {"job": job})
    else:
        state.job.write(job)

    assert job_that_pins_release(state) == pinned_by


def test_a_queue_entry_pins_the_release_of_an_idle_node(state):
    state.order.delete()
    assert job_that_pins_release(state) is None

    shutil.copy(RELEASED / "entry.json", state.queue)
    assert job_that_pins_release(state) == "next"


def test_a_stop_frees_a_node_that_is_down_but_not_one_that_is_still_stopping(state, monkeypatch):
    shutil.copy(RELEASED / "stop.json", state.stop.path)
    assert job_that_pins_release(state) is None

    monkeypatch.setattr(supervisor_client, "status", lambda _: {"job": state.job.require()})
    assert job_that_pins_release(state) == "plain"


def test_a_damaged_supervisor_is_replaced_under_any_job(state):
    state.supervisor.write_bytes(b"")

    assert job_that_pins_release(state) is None
