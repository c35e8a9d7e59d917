"""The bundled examples, under a real torchrun on loopback."""

import json
import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples import gpt

EXAMPLES = Path(gpt.__file__).parent
TWO_RANKS = [
    *("-m", "torch.distributed.run", "--nproc_per_node=2", "--local_addr=127.0.0.1"),
    *("--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0"),
]


def python(*args, cwd, **env):
    env = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "OMP_NUM_THREADS": "1",
        **env,
    }
    result = subprocess.run(
        [sys.executable, *args], cwd=cwd, env=env, capture_output=True, text=True, timeout=180, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def digests(stdout):
    return dict(re.findall(r"^rank (\d+) weights sha256 ([0-9a-f]{64})$", stdout, re.MULTILINE))


def read_metrics(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def test_minimal_converges_to_the_same_weights_on_both_ranks(tmp_path):
    stdout = python(*TWO_RANKS, EXAMPLES / "minimal.py", cwd=tmp_path)

    losses = [float(loss) for loss in re.findall(r"loss (\S+)", stdout)]
    assert losses[-1] < losses[0] / 1000
    saved = gpt.fingerprint(torch.load(tmp_path / "output/model.pt", weights_only=True))
    assert digests(stdout) == {"0": saved, "1": saved}


def test_gpt_learns_on_two_ranks_and_saves_what_it_learnt(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 999}\n')
    flags = ["--steps=25", "--eval-interval=20", "--log-interval=10"]
    stdout = python(*TWO_RANKS, EXAMPLES / "gpt.py", *flags, cwd=tmp_path, WIRETRAIN_OUTPUT_DIR=str(tmp_path))

    records = read_metrics(tmp_path)
    assert [record["step"] for record in records] == [0, 10, 20, 25]
    assert records[1].keys() == {"step", "seconds", "loss", "tokens_per_second"}
    assert records[1]["tokens_per_second"] * records[1]["seconds"] == pytest.approx(2 * 10 * 8 * 64, rel=0.05)
    first, middle, last = (record["val_loss"] for record in records if "val_loss" in record)
    assert first == pytest.approx(math.log(256), abs=0.3)
    assert last < middle < first - 1.5

    checkpoint = torch.load(tmp_path / "model.pt", weights_only=True)
    gpt.GPT(**checkpoint["config"]).load_state_dict(checkpoint["model"])
    saved = gpt.fingerprint(checkpoint["model"])
    assert digests(stdout) == {"0": saved, "1": saved}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["metrics.jsonl", "model.pt"]


def test_gpt_trains_alone_on_the_smallest_file_and_without_numpy(tmp_path):
    (tmp_path / "data").write_bytes(b"\x00\xff" * 45)
    (tmp_path / "numpy.py").write_text("raise ModuleNotFoundError('numpy')")
    flags = ["--data=data", "--context=8", "--steps=20"]
    stdout = python(EXAMPLES / "gpt.py", *flags, cwd=tmp_path, PYTHONPATH=str(tmp_path))

    assert read_metrics(tmp_path / "output")[-1]["val_loss"] < 0.5
    assert digests(stdout).keys() == {"0"}


def test_missing_data_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"no file .*absent\.txt"):
        gpt.load_data(tmp_path / "absent.txt", context=8)


@pytest.mark.parametrize("size", [0, 89])
def test_too_little_data_is_named_with_the_size_needed(tmp_path, size):
    (tmp_path / "data").write_bytes(bytes(size))
    with pytest.raises(SystemExit, match=rf"data holds {size} bytes.* at least 90"):
        gpt.load_data(tmp_path / "data", context=8)


def test_a_batch_depends_on_seed_step_and_rank_alone():
    def draw(seed, step, rank):
        batch = gpt.draw_batch(torch.arange(10_000), size=4, context=8, seed=seed, step=step, rank=rank)
        return tuple(batch.flatten().tolist())

    cases = [(seed, step, rank) for seed in range(3) for step in range(3) for rank in range(3)]
    batches = {case: draw(*case) for case in cases}
    assert len(set(batches.values())) == len(cases)
    assert {case: draw(*case) for case in reversed(cases)} == batches


def test_the_model_cannot_see_the_byte_it_predicts():
    model = gpt.GPT(context=4, width=8, layers=2, heads=2)
    one, other = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 200]]))

    torch.testing.assert_close(one[:-1], other[:-1])
    assert not torch.allclose(one[-1], other[-1])
