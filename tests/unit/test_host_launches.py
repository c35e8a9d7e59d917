"""What the job module leaves on a host for its supervisor."""

import shutil
from pathlib import Path

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import StateDir
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import launches

ORDER = Path(__file__).parents[1] / "fixtures/0.3.0/order.json"


@pytest.fixture
def state(tmp_path):
    """A host with a launch, whose node is down."""
    state = StateDir(tmp_path)
    state.control.mkdir()
    shutil.copy(ORDER, state.order.path)
    state.secrets.write({"secrets": {"TOKEN": "hunter2"}})
    return state


@pytest.mark.parametrize(("given", "code"), [({}, "requested"), ({"code": "replaced"}, "replaced")])
def test_a_stop_is_stored_with_its_code_and_deletes_the_secrets(state, given, code):
    launches.stop(state, "why", check_mode=False, **given)

    assert state.stop.read() == {"launch": state.order.read()["launch"]["id"], "reason": "why", "code": code}
    assert state.secrets.read() is None


@pytest.mark.parametrize("how", [{"check_mode": True}, {"check_mode": False, "only": ["0099-other"]}])
def test_a_check_or_the_stop_of_another_launch_changes_nothing(state, how):
    assert not launches.stop(state, "why", **how)
    assert state.stop.read() is None
    assert state.secrets.read()
