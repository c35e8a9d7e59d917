import sys

import pytest

from . import shared_fleet
from .mirrors import Trainers

_intern = sys.intern


def intern(string, /):
    return _intern(str(string))


# Ansible replaces sys.intern with an object unless it takes subclasses of str, and torch._dynamo then fails
# to import, as it needs a function. This one suits both, whichever of them a test imports first.
sys.intern = intern


@pytest.fixture
def trainers(tmp_path):
    trainers = Trainers(tmp_path)
    with trainers.running:
        assert trainers.restart("abc") == {}
        yield trainers


@pytest.fixture
def shared(tmp_path, monkeypatch):
    """Two hosts that users share."""
    return shared_fleet.Fleet(tmp_path, monkeypatch)


@pytest.fixture
def ada(shared):
    return shared.user("ada")


@pytest.fixture
def bob(shared):
    return shared.user("bob")
