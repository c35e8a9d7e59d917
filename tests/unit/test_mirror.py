"""Copies of job_checkpoint_dir among real replicas on loopback."""

import io
import os
import pickle
import shutil

import pytest

from wiretrain_node.checkpoints.intact import is_whole

from .mirrors import archive, safetensors


def test_rank_0s_files_outlive_its_disk_and_its_deletions_count(trainers):
    for step in "123":
        trainers.write("a", f"step-{step}/model.pt", archive(step))
        trainers.snapshot()
    trainers.restart("abc")
    shutil.rmtree(trainers.root / "a/folder/step-1")
    trainers.snapshot()
    shutil.rmtree(trainers.root / "a")
    assert trainers.restart("abc") == {"step-2/model.pt": archive("2"), "step-3/model.pt": archive("3")}
    assert not (trainers.root / "b/folder/step-1").exists()


def test_a_checkpoint_that_was_not_yet_copied_survives_the_loss_of_another_host(trainers):
    trainers.write("a", "model.pt", archive("1"))
    trainers.snapshot()
    trainers.write("a", "model.pt", archive("2"))
    assert trainers.restart("ab") == {"model.pt": archive("2")}
    assert sorted(trainers.files("b", "store/blobs").values()) == sorted([archive("1"), archive("2")])


@pytest.mark.parametrize(("name", "make"), [("model.pt", archive), ("model.safetensors", safetensors)])
def test_a_half_written_file_replaces_nothing_and_is_set_aside(trainers, name, make):
    trainers.write("a", name, make("good"))
    trainers.snapshot()
    trainers.write("a", name, make("next")[:-3])
    trainers.snapshot()
    assert f"{name} on a is half-written" in trainers.said[-1]
    assert trainers.restart("abc") == {name: make("good")}
    assert list(trainers.files("a", "store/set-aside").values()) == [make("next")[:-3]]


@pytest.mark.parametrize(("wrote", "left"), [("abc", "ab"), ("ab", "abc")])
def test_shards_of_two_steps_are_never_mixed(trainers, wrote, left):
    for host in "abc":
        trainers.write(host, f"{host}.distcp", archive("1"))
    trainers.write("a", ".metadata", archive("1"))
    trainers.snapshot()
    trainers.write("a", "best.pt", archive("1"))
    trainers.snapshot()
    for host in wrote:
        trainers.write(host, f"{host}.distcp", archive("2"))
    assert trainers.restart(left) == dict.fromkeys(
        ["a.distcp", "b.distcp", "c.distcp", ".metadata", "best.pt"], archive("1")
    )


def test_a_host_that_returns_does_not_bring_back_the_past(trainers):
    trainers.write("a", "model.pt", archive("1"))
    trainers.snapshot()
    trainers.write("a", "model.pt", archive("never copied"))
    assert trainers.restart("bc") == {"model.pt": archive("1")}
    trainers.write("b", "model.pt", archive("2"))
    assert trainers.restart("abc") == {"model.pt": archive("2")}


def test_an_empty_shard_is_whole_unless_it_takes_the_place_of_data(trainers):
    trainers.write("a", "0.distcp", archive("1"))
    trainers.write("b", "1.distcp", b"")
    trainers.write("a", ".metadata", b"index")
    trainers.snapshot()
    trainers.write("a", "0.distcp", b"")
    trainers.write("b", "1.distcp", b"")
    assert trainers.restart("abc") == {"0.distcp": archive("1"), "1.distcp": b"", ".metadata": b"index"}


def test_rank_0s_first_checkpoint_is_kept_although_another_host_is_lost(trainers):
    trainers.write("a", "model.pt", archive("1"))
    assert trainers.restart("ab") == {"model.pt": archive("1")}


def test_a_folder_that_the_script_empties_was_not_wiped(trainers):
    trainers.write("b", "1.pt", archive("1"))
    trainers.snapshot()
    trainers.restart("ab")
    for host in "ab":
        (trainers.root / host / "folder/1.pt").unlink()
    trainers.write("a", "2.pt", archive("2"))
    trainers.snapshot()
    assert trainers.restart("b") == {"2.pt": archive("2")}


def test_a_node_that_was_ahead_keeps_what_the_others_never_saw(trainers):
    trainers.restart("a")
    trainers.write("a", "model.pt", archive("5000"))
    trainers.snapshot()
    trainers.restart("b")
    assert trainers.restart("ab") == {}
    assert list(trainers.files("a", "store/set-aside").values()) == [archive("5000")]


def test_logs_travel_with_a_save_and_links_stay_links(trainers):
    trainers.write("a", "step-1/model.pt", archive("1"))
    trainers.write("a", "train.log", b"line")
    (trainers.root / "a/folder/latest").symlink_to("step-1")
    trainers.snapshot()
    shutil.rmtree(trainers.root / "a")
    assert trainers.restart("bc") == {"step-1/model.pt": archive("1"), "train.log": b"line"}
    assert os.readlink(trainers.root / "b/folder/latest") == "step-1"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.pt", archive("x")),
        ("a.distcp", archive("x") + archive("y")),
        ("a.safetensors", safetensors("data")),
        ("trainer_state.json", b'{"log": [{"step": 1}]}'),
        (".metadata", pickle.dumps({"shards": 2})),
    ],
    ids=["zip", "shard", "safetensors", "trainer", "index"],
)
def test_every_truncation_is_noticed(name, content):
    whole = []
    for size in range(len(content) + 1):
        whole += [size] * (is_whole(name, io.BytesIO(content[:size])) is not False)
    # Between two of a shard's archives, nothing shows that more should follow.
    between = [len(archive("x"))] if name == "a.distcp" else []
    # The snapshot rules see to it that an empty file of the other kinds counts for nothing.
    assert whole == [0] * (name in ("a.distcp", ".metadata")) + between + [len(content)]


@pytest.mark.parametrize("has_saved", [False, True])
def test_a_last_save_that_could_not_be_copied_is_warned_of_only_if_there_is_one(trainers, has_saved):
    if has_saved:
        trainers.write("a", "ckpt.pt", archive("1"))
    trainers.cut_off("b")

    trainers.finish(cut_short=True)

    assert ("may be only on the host that wrote it" in str(trainers.said)) == has_saved
