"""NCCL over WireGuard on one GPU. The planner's NCCL_HOSTID makes its two ranks count as two machines."""

from pathlib import Path

import pytest

from tests.system.training import (
    assert_gradients_crossed_the_tunnel,
    check_compression,
    check_diloco,
    check_gpt,
    check_minimal,
    check_unchanged_diloco,
    train,
)

HARD_CODED = Path(__file__).with_name("hard_coded_nccl.py")
HARD_CODED_STEPS = 10


def test_the_minimal_example_trains_through_the_tunnel(rig):
    check_minimal(rig, device="cuda:0", backend="nccl")


def test_the_gpt_trains_through_the_tunnel(rig):
    check_gpt(rig, device="cuda:0", backend="nccl")


def test_a_script_that_hard_codes_nccl_and_its_device_trains_through_the_tunnel(rig):
    train(rig, HARD_CODED, HARD_CODED_STEPS, rig.output_dir("a"), device="cuda:0", backend="nccl")

    assert_gradients_crossed_the_tunnel(rig, steps=HARD_CODED_STEPS)


def test_diloco_sends_a_byte_a_number_through_the_tunnel(rig):
    check_diloco(rig, device="cuda:0", backend="nccl")


@pytest.mark.parametrize(
    "rig", [{"job_compression": each} for each in ("fp16", "bf16", "powersgd")], indirect=True
)
def test_compressed_gradients_train_the_gpt(rig):
    check_compression(rig, device="cuda:0", backend="nccl")


@pytest.mark.parametrize("rig", [{"job_compression": "diloco", "job_diloco_every": 8}], indirect=True)
def test_diloco_trains_the_unchanged_gpt(rig):
    check_unchanged_diloco(rig, device="cuda:0", backend="nccl")
