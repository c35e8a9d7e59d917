import pytest

from .pair import supervised


@pytest.fixture
def pair(tmp_path):
    with supervised(tmp_path) as pair:
        yield pair
