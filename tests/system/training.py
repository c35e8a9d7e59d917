"""Training on the rig, and what must hold afterwards. The same for Gloo here and NCCL in tests/gpu."""

import json
import re
from pathlib import Path

import torch

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer.collection import EXAMPLES
from wiretrain_node.mesh import names

GPT_STEPS = 20


def train(rig, *command, device, backend, end_equal=True):
    """Run a script that reports as the examples do. Return what rank 0 printed."""
    for node in rig.nodes.values():
        names.publish(rig.plan.table, rig.plan.launch["nodes"], Path(node.hosts_file))
    processes = [rig.torchrun(name, command) for name in rig.nodes]
    try:
        assert [process.wait() for process in processes] == [0, 0]
    finally:
        for name, process in zip(rig.nodes, processes, strict=True):
            print(f"--- {name}\n{process.output}")  # Either node may hold the cause of a failure.

    fingerprints = []
    for rank, process in enumerate(processes):
        assert f"rank {rank} of 2 on {device} with {backend}" in process.output
        fingerprints += re.findall(rf"rank {rank} weights sha256 (\w+)", process.output)
    first, second = fingerprints
    assert (first == second) == end_equal
    return processes[0].output


def assert_gradients_crossed_the_tunnel(rig, *, steps):
    """Between two ranks, an all-reduce brings each at least as many bytes as the tensor has.

    The rig bars TCP outside the tunnel. With a model of some size, this rules out shared memory too.
    """
    saved = torch.load(rig.output_dir("a") / "model.pt")
    model_bytes = sum(tensor.nbytes for tensor in saved.get("model", saved).values())
    for name in rig.nodes:
        assert rig.received_bytes(name) >= steps * model_bytes


def check_minimal(rig, *, device, backend):
    output = train(rig, EXAMPLES / "minimal.py", device=device, backend=backend)

    progress = re.findall(r"step (\d+)/\d+  loss ([\d.]+)", output)
    (_, first_loss), (steps, last_loss) = progress[0], progress[-1]
    assert float(last_loss) < float(first_loss) / 100
    assert_gradients_crossed_the_tunnel(rig, steps=int(steps))


def check_gpt(rig, *, device, backend):
    train(rig, EXAMPLES / "gpt.py", f"--steps={GPT_STEPS}", device=device, backend=backend)

    first, *_, last = map(json.loads, (rig.output_dir("a") / "metrics.jsonl").read_text().splitlines())
    assert last["val_loss"] < first["val_loss"] - 1
    assert_gradients_crossed_the_tunnel(rig, steps=GPT_STEPS)


def check_diloco(rig, *, device, backend):
    """Five exchanges of a byte a number follow the first weights, where DDP would send 160 bytes."""
    train(
        rig,
        EXAMPLES / "gpt_diloco.py",
        "--steps=40",
        "--every=8",
        "--overlap=3",
        device=device,
        backend=backend,
    )

    first, *_, last = map(json.loads, (rig.output_dir("a") / "metrics.jsonl").read_text().splitlines())
    assert last["loss"] < first["loss"] - 1
    numbers = sum(tensor.numel() for tensor in torch.load(rig.output_dir("a") / "model.pt")["model"].values())
    assert 5 * numbers < rig.received_bytes("a") < 8 * numbers


def check_compression(rig, *, device, backend):
    output = train(rig, EXAMPLES / "gpt.py", "--steps=40", device=device, backend=backend)

    assert "job_compression sends gradients as" in output
    first, *_, last = map(json.loads, (rig.output_dir("a") / "metrics.jsonl").read_text().splitlines())
    assert last["val_loss"] < first["val_loss"] - 1
    numbers = sum(tensor.numel() for tensor in torch.load(rig.output_dir("a") / "model.pt")["model"].values())
    assert rig.received_bytes("a") < 40 * 3 * numbers


def check_unchanged_diloco(rig, *, device, backend):
    """With job_diloco_every=8, ten exchanges of a byte a number, where DDP would send 320 bytes."""
    output = train(rig, EXAMPLES / "gpt.py", "--steps=80", device=device, backend=backend, end_equal=False)

    assert "exchanges the model every 8 steps" in output
    first, *_, last = map(json.loads, (rig.output_dir("a") / "metrics.jsonl").read_text().splitlines())
    assert last["val_loss"] < first["val_loss"] - 1
    numbers = sum(tensor.numel() for tensor in torch.load(rig.output_dir("a") / "model.pt")["model"].values())
    assert 8 * numbers < rig.received_bytes("a") < 20 * numbers
