"""What keeps a job from succeeding, or ends it at once."""

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import images, launch, recommendation
from wiretrain_node.health.postmortem import Trail
from wiretrain_node.workers import remarks

from . import factories

NODES = {name: {"procs": 1, "node_rank": rank} for rank, name in enumerate("ab")}
CLOSED_STORE = """\
[rank1]:[W102 10:00:00.123456789 TCPStore.cpp:125] [c10d] recvValue failed on SocketImpl(fd=3): Failed to recv
Exception raised from recvBytes at /torch/csrc/distributed/c10d/Utils.hpp:682 (most recent call first):
frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x80 (0x7f in /torch/lib/libc10.so)
frame #1: <unknown function> + 0x5ffd531 (0x7f in /torch/lib/libtorch_cpu.so)

[rank1]:[W102 10:00:00.2 ProcessGroupNCCL.cpp:1771] Failed to check the "should dump" flag on TCPStore
""".splitlines()


@pytest.mark.parametrize(
    ("seen", "has_ended", "is_said"),
    [
        ([], False, False),
        (["stepped"], False, True),
        (["stepped", "compressing"], False, False),
        (["compressing"], True, True),
        (["stepped", "compressed"], True, False),
    ],
)
def test_compression_that_does_nothing_is_said_at_the_first_step(seen, has_ended, is_said):
    found = remarks.judge(["joined", *seen], NODES, {"WIRETRAIN_COMPRESSION": "diloco"}, has_ended=has_ended)

    assert (found.remarks.get("compression") == remarks.UNCOMPRESSED) == is_said


@pytest.mark.parametrize(("more", "refusal"), [([], remarks.UNMET), (["compressed"], None)])
def test_a_job_that_ends_before_its_hosts_have_met_does_not_succeed(more, refusal):
    seen = ["joined", "stepped", "compressing", *more]

    assert remarks.judge(seen, NODES, {"WIRETRAIN_COMPRESSION": "diloco"}, has_ended=True).refusal == refusal


@pytest.mark.parametrize(
    ("seen", "env", "is_refused"),
    [
        (["apart", "stepped"], {}, True),
        (["apart"], {}, False),
        (["apart", "joined", "stepped"], {}, False),
        (["apart", "stepped"], {"WIRETRAIN_SEPARATE_WORLDS": "1"}, False),
    ],
)
def test_a_script_that_trains_in_a_group_of_its_own_host_is_refused(seen, env, is_refused):
    assert bool(remarks.judge(seen, NODES, env, has_ended=False).refusal) == is_refused


def test_warnings_of_the_closed_store_are_dropped_and_a_real_errors_stack_is_kept():
    trail, real = Trail(), ["CUDA error: an illegal memory access", *CLOSED_STORE[1:4]]

    kept = [
        line
        for piece in (["saved", *CLOSED_STORE[:2]], CLOSED_STORE[2:], real)
        for line in trail.without_noise(piece)
    ]

    assert kept == ["saved", *real]


def test_the_loss_of_a_peer_keeps_its_words_and_not_its_stacks():
    words = [
        "[rank0]:[E102 NCCL.cpp:2068] NCCL error: remote process exited or there was a network error",
        "socketProgress: Connection closed by remote peer",
        "terminate called after throwing an instance of 'c10::DistBackendError'",
    ]
    stack = CLOSED_STORE[1:4]

    assert Trail().without_noise([*words[:2], *stack, words[2], *(f"[rank0]: {x}" for x in stack)]) == words


def test_an_earlier_retry_hides_no_stack():
    lines = ["Connection reset by peer. Retrying.", *["a step"] * 5, "CUDA error", *CLOSED_STORE[1:4]]

    assert Trail().without_noise(lines) == lines


def test_hosts_whose_unpinned_requirements_have_come_out_differently_are_refused():
    fleet = factories.fleet(node_requirements="requirements.txt")
    surveys = factories.provisioned(fleet)
    for name, version in zip("abc", ("4.1", "4.1", "5.0"), strict=True):
        surveys[name]["node"]["packages"] = f"numpy==2 transformers=={version}"

    with pytest.raises(WiretrainError, match=r"c: has transformers==5\.0, where a, b has transformers==4\.1"):
        launch.check_ready(fleet, surveys, code_bytes=0)


def test_images_that_the_inventory_makes_different_are_remarked_on():
    alike, mixed = (
        factories.fleet(node_image="one", host_vars={"c": {"node_image": c}}) for c in ("one", "two")
    )

    assert images.differences(alike, factories.provisioned(alike)) == []
    assert "(a, b: one; c: two)" in images.differences(mixed, factories.provisioned(mixed))[0]


@pytest.mark.parametrize(
    ("seconds", "is_equal", "method"),
    [(0.1, False, "none"), (0.8, True, "bf16"), (40, True, "diloco"), (40, False, "islands")],
)
def test_the_doctor_recommends_what_suits_the_links(seconds, is_equal, method):
    assert recommendation.for_links({"seconds": seconds}, is_equal)["method"] == method
