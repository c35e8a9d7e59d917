"""DiLoCo with two workers on each of two hosts, which all share one GPU."""

import re
from pathlib import Path

import pytest
import torch

from wiretrain_torch.diloco import layout
from wiretrain_torch.diloco.outer import Outer, mean_of
from wiretrain_torch.diloco.rule import Rule
from wiretrain_torch.diloco.weights import Weights

HALVES = Path(__file__).parent / "jobs/halves.py"
DILOCO = {"job_compression": "diloco", "job_procs": 2, "node_gpus": 2}


def run(rig, *ways):
    processes = [rig.torchrun(name, [HALVES, *ways]) for name in rig.nodes]
    statuses = [process.wait() for process in processes]
    print(output := "\n".join(process.output for process in processes))
    return statuses, output


@pytest.mark.parametrize("rig", [DILOCO], indirect=True)
@pytest.mark.parametrize("way", ["ddp", "device_id", "fsdp"])
def test_hosts_learn_each_others_half_with_an_automatic_interval(rig, way):
    statuses, output = run(rig, way)

    assert statuses == [0, 0]
    assert max(map(float, re.findall(r"loss ([\d.]+)", output))) < 0.05


@pytest.mark.parametrize("rig", [DILOCO], indirect=True)
def test_a_step_inside_a_cuda_graph_is_refused(rig):
    statuses, output = run(rig, "short", "graph")

    assert all(statuses)
    assert "inside a CUDA graph" in output


@pytest.mark.parametrize("rig", [{**DILOCO, "job_compression": "powersgd"}], indirect=True)
def test_powersgd_leaves_each_rank_its_own_random_numbers(rig):
    _, output = run(rig)

    assert len(set(re.findall("next draws (.*)", output))) == 4


@pytest.mark.usefixtures("gpu")
def test_the_outer_step_gives_on_the_gpu_what_it_gives_on_the_cpu():
    def after_three_rounds(device):
        generator, shapes = torch.Generator().manual_seed(0), [(512, 256), (256,), (3000, 64)] * 4
        tensors = [torch.zeros(shape, device=device) for shape in shapes]
        outer = Outer(
            Weights(tensors, None, lambda _: 0), layout.pack(tensors, set(map(id, tensors[::3])), 8)
        )
        outer.rebase()
        for _ in range(3):
            torch._foreach_add_(
                tensors, [torch.randn(shape, generator=generator).to(device) for shape in shapes]
            )
            sent = outer.send(outer.pieces, 8)
            outer.step({number: mean_of([(update, 1.0)]) for number, update in sent.items()}, sent, Rule())
            outer.settle(outer.pieces)
        return torch.cat([tensor.flatten().cpu() for tensor in tensors])

    expected = after_three_rounds("cpu")

    assert (after_three_rounds("cuda") - expected).norm() < 0.05 * expected.norm()
