"""The choice of node_image, and which GPUs a torch can use."""

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.gpus import can_run
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import images
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.problems import Problems

from .factories import fleet, gpus, provisioned, survey, system, with_job

NEW, OLD = images.OFFICIAL
CAPABILITIES = {"H": "9.0", "V": "7.0", "P": "6.1", "B": "10.0"}
H100, V100, P40, B200 = ({"name": n, "capability": c} for n, c in CAPABILITIES.items())
OLD_DRIVER = {"driver": "535.104.05"}


def choose(*kinds, running=None, busy=False, changing=None, **variables):
    """Each kind is the GPU of one host. The first host runs the image `running`."""
    hosts = fleet("abc"[: len(kinds)], node_gpus="all", **variables)
    surveys = {
        name: survey(name, gpus=gpus(1, **kind)) for name, kind in zip(hosts.hosts, kinds, strict=True)
    }
    surveys["a"]["node"] = running and {"image": running}
    problems = Problems()
    choice = images.choose(
        hosts, with_job(surveys) if busy else surveys, changing=changing or list(surveys), problems=problems
    )
    return choice, problems.lines()


@pytest.mark.parametrize(
    ("kinds", "running", "image"),
    [
        ((H100, B200), None, NEW),
        ((H100, V100), None, OLD),
        ((P40,), None, OLD),
        ((H100, H100 | OLD_DRIVER), None, OLD),
        (({"capability": "8.9"}, {"capability": "12.1"}), None, NEW),
        ((H100, H100), OLD, OLD),
        ((H100, V100), NEW, OLD),
        ((H100, H100), "team/torch:2", NEW),
    ],
)
def test_auto_gives_all_hosts_the_image_that_they_can_run_and_keeps_it(kinds, running, image):
    choice, problems = choose(*kinds, running=running)

    assert (set(choice.images.values()), problems) == ({image}, [])
    assert (choice.note is None) == (running == image)


def test_the_note_names_the_host_that_needs_the_older_image():
    assert "because of b: its V has compute capability 7.0" in choose(H100, V100)[0].note


@pytest.mark.parametrize(
    ("kinds", "words"),
    [
        ((B200, V100, B200), "b: its V has compute capability 7.0"),
        ((V100, B200, P40), f"It could run {NEW}, but a cannot"),
        ((H100, B200 | OLD_DRIVER), "Upgrade its driver"),
        ((V100, B200 | OLD_DRIVER), "Upgrade its driver"),
        ((H100, {"driver": "470.57", "capability": None}), "b: its NVIDIA driver is 470.57"),
        ((H100, {"capability": "3.7"}), "No other official image fits it either. Leave it out"),
    ],
)
def test_where_none_fits_the_odd_host_is_named(kinds, words):
    (line,) = choose(*kinds)[1]

    assert line.startswith("b: ")
    assert words in line


@pytest.mark.parametrize(
    ("hindrance", "words"),
    [({"busy": True}, "once the job has ended"), ({"changing": ["b"]}, "with a as well")],
)
def test_a_fleet_is_not_moved_under_a_job_or_in_part(hindrance, words):
    (line,) = choose(H100, V100, running=NEW, **hindrance)[1]

    assert line.startswith("b: ")
    assert words in line


def test_there_is_no_official_image_for_arm():
    problems = Problems()
    images.choose(
        fleet("a"), {"a": survey("a", system=system(architecture="aarch64"))}, changing="a", problems=problems
    )

    assert problems.lines() == ["a: there is no official image for its aarch64 processor. Set node_image."]


@pytest.mark.parametrize(
    ("image", "driver", "needed"),
    [
        (NEW, "575.57.08", 580),
        ("nvidia/cuda:12.4.1-base", "470.57", 525),
        ("team/torch:2.9-cu130", "570.1", 580),
        ("team/torch:2", "418.87", 450),
        ("pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime", "535.104.05", None),
    ],
)
def test_a_named_image_is_kept_and_its_cuda_is_compared_with_the_driver(image, driver, needed):
    choice, problems = choose({"driver": driver}, node_image=image)

    assert choice == ({"a": image}, None)
    assert [f"needs {needed} or later" in line for line in problems] == [True] * bool(needed)


@pytest.mark.parametrize(
    ("built", "capability", "runs"),
    [
        ("sm_80", "8.9", True),
        ("sm_86", "8.0", False),
        ("sm_80 sm_90", "10.0", False),
        ("sm_90 compute_90", "12.0", True),
        ("sm_100a", "10.3", False),
        ("sm_100f", "10.3", True),
        ("sm_90a compute_90a", "10.0", False),
        ("sm_120", "12.0", True),
        ("", "7.0", True),
        ("sm_90", None, True),
    ],
)
def test_which_gpus_a_build_covers(built, capability, runs):
    assert can_run(built.split(), capability) == runs


def test_an_image_of_the_users_own_is_checked_by_what_its_torch_says():
    hosts, problems = fleet("ab", node_gpus="all", node_image="team/torch:2"), Problems()
    surveys = provisioned(hosts)
    surveys["b"]["gpus"] = gpus(2, **V100)
    for each in surveys.values():
        each["node"]["architectures"] = ["sm_80", "sm_90"]

    images.check_built_for(hosts, surveys, problems)

    (line,) = problems.lines()
    assert line.startswith(
        "b: its V has compute capability 7.0, and the torch in node_image was built only for"
    )
