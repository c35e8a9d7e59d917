"""tests/gpu without the GPU, so that all of it but NCCL runs on any machine."""

import pytest

from .plans import Plan
from .rig import rig_for
from .training import check_gpt, check_minimal


@pytest.fixture
def rig(tmp_path):
    with rig_for(Plan.of_linked_nodes(node_gpus=0), tmp_path) as rig:
        yield rig


def test_the_minimal_example_trains_through_the_tunnel(rig):
    check_minimal(rig, device="cpu", backend="gloo")


def test_the_gpt_trains_through_the_tunnel(rig):
    check_gpt(rig, device="cpu", backend="gloo")
