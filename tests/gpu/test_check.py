"""The check that each launch begins with, on real GPUs."""

import subprocess
import sys

import torch

from wiretrain_node.patches import gpu_check


def test_working_gpus_pass_and_a_missing_one_is_named(tmp_path):
    def check(count):
        command = [sys.executable, "-m", gpu_check.__name__, "-", tmp_path / "events"]
        return subprocess.call([*command, *(f"GPU {index}" for index in range(count))], cwd="train")

    (tmp_path / "events").touch()
    count = torch.cuda.device_count()
    assert count
    assert check(count) == 0
    assert check(count + 1) == 1
    assert f"CUDA does not work on GPU {count}: " in (tmp_path / "events").read_text()
