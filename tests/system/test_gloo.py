"""tests/gpu without the GPU, so that all of it but NCCL runs on any machine."""

import pytest

from .plans import Plan
from .rig import rig_for
from .training import check_compression, check_diloco, check_gpt, check_minimal, check_unchanged_diloco


@pytest.fixture
def rig(tmp_path, request):
    plan = Plan.of_linked_nodes(node_gpus=0, **getattr(request, "param", {}))
    with rig_for(plan, tmp_path) as rig:
        yield rig


def test_the_minimal_example_trains_through_the_tunnel(rig):
    check_minimal(rig, device="cpu", backend="gloo")


def test_the_gpt_trains_through_the_tunnel(rig):
    check_gpt(rig, device="cpu", backend="gloo")


def test_diloco_sends_a_byte_a_number_through_the_tunnel(rig):
    check_diloco(rig, device="cpu", backend="gloo")


@pytest.mark.parametrize("rig", [{"job_compression": "fp16"}], indirect=True)
def test_compressed_gradients_train_the_gpt(rig):
    check_compression(rig, device="cpu", backend="gloo")


@pytest.mark.parametrize("rig", [{"job_compression": "diloco", "job_diloco_every": 8}], indirect=True)
def test_diloco_trains_the_unchanged_gpt(rig):
    check_unchanged_diloco(rig, device="cpu", backend="gloo")
