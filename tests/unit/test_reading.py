"""What a script on one host finds of what others have just written, among real replicas."""

import pytest

from .mirrors import Trainers


def read(trainers, host, name):
    trainers.need(host, name)
    path = trainers.path(host, name)
    return path.read_bytes() if path.exists() else None


@pytest.mark.parametrize("seconds", [None, 0, 1], ids=["at once", "after a step", "after the copy"])
def test_each_write_and_deletion_is_seen_by_all(trainers, seconds):
    trainers.step()
    trainers.write("a", "keeps.pt", b"kept")
    for content in (b"1", b"22", None, b"3"):
        trainers.write("a", "best/model.pt", content) if content else trainers.path(
            "a", "best/model.pt"
        ).unlink()
        if seconds is not None:
            trainers.step()
            trainers.snapshot(seconds)

        assert [read(trainers, host, "best/model.pt") for host in "abc"] == [content] * 3

    trainers.step()
    trainers.snapshot(1)
    assert trainers.mirrors["a"].replica.snapshot["own"] == {}


def test_a_host_reads_its_own_version_and_no_file_that_is_being_written(trainers):
    for host in "ab":
        trainers.write(host, "loader.pkl", host.encode())
    trainers.write("a", "model.pt", b"half")

    with trainers.path("a", "model.pt").open("ab"):
        assert read(trainers, "b", "model.pt") is None
    assert [read(trainers, host, "loader.pkl") for host in "abc"] == [b"a", b"b", b"a"]


def test_links_are_followed_as_they_are_now(trainers):
    for step in "12":
        trainers.write("a", f"step-{step}/model.pt", step.encode())
        trainers.path("a", "latest").unlink(missing_ok=True)
        trainers.path("a", "latest").symlink_to(f"step-{step}")

        assert read(trainers, "b", "latest/model.pt") == step.encode()


def test_listing_and_pruning_copy_nothing(trainers):
    trainers.step()
    for step in "12":
        for host in "bc":
            trainers.write(host, f"{host}-{step}.pt", f"{host}{step}".encode())
    trainers.write("b", "more/file", b"1")

    assert trainers.need("a", "", "list") == ["b-1.pt", "b-2.pt", "c-1.pt", "c-2.pt"]
    assert [trainers.need("a", name, "remove") for name in ("b-1.pt", "c-1.pt", "c-1.pt")] == [
        ["b-1.pt"],
        ["c-1.pt"],
        [],
    ]

    assert [path.name for path in trainers.path("a").iterdir()] == ["more"]
    assert not trainers.files("a", "store/blobs")
    trainers.step()
    trainers.snapshot(1)
    assert trainers.files("c") == {"c-2.pt": b"c2"}
    assert trainers.restart("abc").keys() == {"b-2.pt", "c-2.pt", "more/file"}


def test_parts_that_rank_0_gathers_and_deletes_within_one_step_are_in_no_save(trainers):
    trainers.step()
    trainers.write("b", "part", b"b")
    trainers.write("a", "whole", read(trainers, "a", "part"))
    trainers.need("a", "part", "remove")
    trainers.step()

    assert trainers.restart("abc") == {"whole": b"b"}


def test_all_shards_are_found_under_the_name_that_rank_0_has_given_their_folder(trainers):
    trainers.step()
    for host in "abc":
        trainers.write(host, f"tmp/{host}.pt", host.encode())
    trainers.move("a", "tmp", "final")

    for host in "abc":
        assert [read(trainers, host, f"final/{each}.pt") for each in "abc"] == [b"a", b"b", b"c"]


def test_a_folder_that_rank_0_has_made_is_there_for_all(trainers):
    trainers.path("a", "step-1/optimizer").mkdir(parents=True)

    trainers.need("b", "step-1/optimizer")

    assert trainers.path("b", "step-1/optimizer").is_dir()


def test_the_one_file_is_read_too(tmp_path):
    trainers = Trainers(tmp_path, "folder/snapshot.pt")
    with trainers.running:
        trainers.restart("ab")
        for content in (b"1", b"2"):
            trainers.write("a", "snapshot.pt", content)
            trainers.need("b", "")

            assert trainers.files("b") == {"snapshot.pt": content}


def test_removing_a_file_leaves_its_folder(trainers):
    trainers.write("a", "gpt2/ckpt.pt", b"1")
    trainers.restart("abc")

    trainers.need("a", "gpt2/ckpt.pt", "remove")

    assert list(trainers.path("a", "gpt2").iterdir()) == []


def test_a_handler_of_sigterm_reads_too_but_does_not_wait_for_a_lost_host(trainers):
    trainers.write("a", "step-1/a.pt", b"1")
    trainers.mirrors["b"].replica.watcher.stop()
    assert read(trainers, "b", "step-1/a.pt") == b"1"

    trainers.cut_off("c")
    assert read(trainers, "b", "step-1/c.pt") is None


@pytest.mark.parametrize("target", [None, "step-2"])
@pytest.mark.parametrize("steps", [0, 1])
def test_a_folder_that_rank_0_has_removed_or_renamed_is_listed_nowhere(trainers, target, steps):
    trainers.step()
    for host in "abc":
        trainers.write(host, f"step-1/{host}.pt", b"old")
        trainers.write(host, f"kept/{host}.pt", b"new")
    trainers.step(steps)

    trainers.move("a", "step-1", target)

    assert [trainers.listing(host) for host in "abc"] == [["kept", *filter(None, [target])]] * 3
