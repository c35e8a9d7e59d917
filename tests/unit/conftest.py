import pytest

from .mirrors import Trainers


@pytest.fixture
def trainers(tmp_path):
    trainers = Trainers(tmp_path)
    with trainers.running:
        assert trainers.restart("abc") == {}
        yield trainers
