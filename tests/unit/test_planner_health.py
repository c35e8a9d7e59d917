"""What `status` makes of the workers' pace and of the GPUs' sensors."""

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.host import nvidia
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import pace, stacks, status
from wiretrain import metrics

from . import factories


def waits(**shares):
    usual = {"seconds": 60, "steps_per_second": 2, "in_collectives": 0, "diloco": False}
    return pace.explain("job", {host: usual | {"waited": share} for host, share in shares.items()})


@pytest.mark.parametrize(
    ("found", "straggler", "advice"),
    [
        (waits(a=0.05, b=0.08, c=0.04), None, ""),
        (waits(a=0.6, b=0.05, c=0.6), "b", "job_islands"),
        (waits(a=0.8, b=0.82, c=0.79), None, "job_compression=diloco"),
    ],
)
def test_a_slow_host_is_told_from_a_slow_link(found, straggler, advice):
    assert found["straggler"] == straggler
    assert advice in found["advice"] if advice else found["advice"] is None
    assert found["computing"] + found["link"] + found["peer"] == pytest.approx(1)


def test_sensors_reach_the_status_and_the_metrics(monkeypatch):
    rows = (
        "0, GPU-0000, 97 %, 1024 MiB, 81559 MiB, 88, 0x0000000000000020, 2\n"
        "1, GPU-0001, [N/A], [N/A], [N/A], [Unknown Error], [Not Supported], [N/A]\n"
    )
    monkeypatch.setattr(nvidia, "run", lambda *_: rows)
    fleet = factories.fleet("a", node_gpus=2)
    surveys = factories.provisioned(fleet)
    surveys["a"]["gpu_health"] = nvidia.health()

    document = status.fleet_status(fleet, surveys)

    errors, throttled = document["nodes"][0]["problems"]
    assert "GPU 0 has had 2 uncorrected" in errors
    assert "GPU 0 is throttled" in throttled
    text = metrics.text(document)
    assert 'wiretrain_gpu_temperature_celsius{gpu="0",host="a",mesh="wiretrain"} 88' in text
    assert 'wiretrain_gpu_temperature_celsius{gpu="1"' not in text


def test_a_gpu_that_has_vanished_is_named():
    fleet = factories.fleet("a", node_gpus=2)
    surveys = factories.provisioned(fleet)
    surveys["a"]["gpus"].pop()

    assert "a GPU has vanished" in status.fleet_status(fleet, surveys)["nodes"][0]["problems"][0]


def test_equal_stacks_are_grouped_and_the_odd_one_comes_first():
    nodes = {h: {"workers": [{"rank": n, "stack": [h == "c"]}]} for n, h in enumerate("abc")}

    groups = stacks.grouped(nodes)

    assert [[worker["host"] for worker in group["workers"]] for group in groups] == [["c"], ["a", "b"]]
