"""The playbooks, Docker and the supervisor, with two workers on each of two hosts that share one GPU.

Without a GPU the same tests train on the CPU, so that they stay in working order.
"""

import json
import re
from pathlib import Path

import pytest

from ..fleet.harness import Fleet, install
from .borrowed import HAS_GPU, lab_with_gpu

pytestmark = pytest.mark.long

HALVES = {"job_src": str(Path(__file__).parent / "jobs"), "job_script": "halves.py", "job_procs": 2}
DEVICE = "cuda:0" if HAS_GPU else "cpu"


@pytest.fixture(scope="module")
def fleet(wheel, tmp_path_factory):
    venv = install(wheel, tmp_path_factory.mktemp("venv"))
    with lab_with_gpu(folder := tmp_path_factory.mktemp("lab")) as (lab, variables):
        (own := lab.inventory.parent / "group_vars").mkdir()
        (own / "gpus.json").write_text(json.dumps(variables))
        fleet = Fleet(lab, folder, venv)
        fleet.play("provision")
        yield fleet


def train(fleet, name, *ways, ok=True, **variables):
    fleet.play("train", ok=ok, job_name=name, job_args=ways, job_timeout=300, **HALVES, **variables)
    return fleet.job(), fleet.log("node1", name) + fleet.log("node2", name)


def test_site_trains_the_gpt(fleet):
    fleet.play("site")

    assert fleet.job()["state"] == "succeeded"
    assert f"on {DEVICE} with {'nccl' if HAS_GPU else 'gloo'}" in fleet.log("node2")
    assert "/opt/torch" in fleet.node("node1", "python3 -c 'import torch; print(torch.__file__)'").stdout


@pytest.mark.parametrize(
    "variables", [{}, {"job_compression": "diloco"}, {"job_islands": True}], ids=["ddp", "diloco", "islands"]
)
def test_hosts_learn_each_others_half(fleet, variables, request):
    _, log = train(fleet, request.node.callspec.id, **variables)

    assert log.count(f"on {DEVICE}") == 4
    assert min(map(float, re.findall(r"loss ([\d.]+)", log))) < 0.05


def test_a_killed_worker_restarts_the_job_and_leaves_no_cxx_stack(fleet):
    job, log = train(fleet, "killed", "killed", job_max_restarts=1)

    assert job["restarts"][0]["cause"].startswith("node2: rank 3 was killed")
    assert log.count("attempt 2 in") == 4
    assert "frame #" not in log


@pytest.mark.parametrize(
    ("ways", "variables"),
    [(["kernel"], {}), (["split", "device_id"], {}), (["asleep"], {"job_compression": "diloco"})],
    ids=["an endless kernel", "a deadlock in a split", "one of a host's workers under DiLoCo"],
)
def test_a_hang_is_named_with_its_rank_and_line(fleet, ways, variables):
    job, _ = train(fleet, ways[0], *ways, ok=False, job_stall_timeout=20, job_stop_grace=3, **variables)

    assert re.match(r"node2: rank 3 has made no progress for 20 s in halves.py:\d+ go_wrong", job["detail"])
