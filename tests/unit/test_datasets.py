"""Whose a dataset is, and which version of it a job sees."""

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.dataset_store import show_all
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError

from .shared_fleet import texts_in


class Interrupted(Exception):
    pass


def interrupt():
    raise Interrupted


def seen(shared):
    return [texts_in(node.data.datasets / "data") for node in shared.nodes.values()]


def test_another_folders_dataset_is_replaced_only_on_request(shared, ada, bob):
    ada.push({"a": "1"})

    with pytest.raises(WiretrainError, match=r"has come from .*/ada/data, .* set push_replace=true"):
        bob.push({"b": "2"})
    bob.push({"b": "2"}, push_replace=True, check_mode=True)
    assert "Would delete 1 file(s):\n  a" in bob.said
    assert seen(shared) == [{"a": "1"}] * 2

    bob.push({"b": "2"}, push_replace=True)
    assert seen(shared) == [{"b": "2"}] * 2


def test_a_folder_with_only_a_placeholder_is_refused(ada):
    with pytest.raises(WiretrainError, match="has no files"):
        ada.push({".gitkeep": ""})


def test_running_and_queued_jobs_keep_their_versions_and_share_unchanged_files(shared, ada):
    node = shared.nodes["a"]
    ada.push({"same": "large", "text": "1"})
    ada.train("running")
    ada.push({"same": "large", "text": "2"})
    queued = ada.train("queued", job_queue=True)
    ada.push({"same": "large", "text": "3"})

    assert [each["text"] for each in seen(shared)] == ["1", "1"]
    assert len({path.stat().st_ino for path in node.data.root.rglob("same")}) == 1
    with pytest.raises(WiretrainError, match="may read it"):
        ada.clean(dataset="data")
    shared.drain()
    assert node.found[queued][1]["data/text"] == "2"
    assert [each["text"] for each in seen(shared)] == ["3", "3"]

    ada.clean()
    assert {path.read_text() for path in node.data.root.rglob("text")} == {"3"}
    ada.clean(dataset="data")
    assert not list(node.data.root.rglob("text"))


def test_no_job_gets_a_version_that_another_has_edited_through_a_shared_file(shared, ada):
    node = shared.nodes["a"]
    ada.push({"same": "large", "text": "1"})
    ada.train("running")
    ada.push({"same": "large", "text": "2"})
    queued = ada.train("queued", job_queue=True)

    (node.data.datasets / "data/same").write_text("edited")
    shared.drain()

    assert node.found[queued][1] == {}
    ada.push({"same": "large", "text": "2"})
    assert seen(shared) == [{"same": "large", "text": "2"}] * 2


def test_after_an_interrupted_push_a_launch_gets_the_last_whole_version_or_is_refused(shared, ada):
    with pytest.raises(Interrupted):
        ada.push({"text": "1"}, meanwhile=interrupt)
    with pytest.raises(WiretrainError, match="No push of data has finished"):
        ada.train("--data=/job/data/data/text")
    ada.push({"text": "1"})
    with pytest.raises(Interrupted):
        ada.push({"text": "2"}, meanwhile=interrupt)

    launch = ada.train("--data=/job/data/data/text")

    assert [node.found[launch][1] for node in shared.nodes.values()] == [{"data/text": "1"}] * 2


def test_a_source_that_changes_in_mid_push_brings_no_version(shared, ada):
    ada.push({"text": "1"})

    with pytest.raises(WiretrainError, match="has changed while it was being sent"):
        ada.push({"text": "2"}, meanwhile=lambda: (ada.folder / "data/text").write_text("3"))

    assert seen(shared) == [{"text": "1"}] * 2


def test_of_two_pushes_at_once_one_wins_whole(shared, ada, bob):
    with pytest.raises(WiretrainError, match="Push again"):
        ada.push({"a": "1"}, meanwhile=lambda: bob.push({"b": "2"}))

    assert seen(shared) == [{"b": "2"}] * 2


def test_a_host_with_another_version_shows_the_job_none(shared, ada):
    ada.push({"text": "1"})
    away = shared.nodes.pop("b")
    ada.push({"text": "2"})
    shared.nodes["b"] = away

    with pytest.raises(WiretrainError, match="b: lacks the last push of data"):
        ada.train("/job/data/data")
    launch = ada.train()

    assert [node.found[launch][1] for node in shared.nodes.values()] == [{"data/text": "2"}, {}]


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_dataset_of_release_0_4_is_kept_and_shown_only_if_it_is_whole(shared, ada, is_whole):
    for data in (node.data for node in shared.nodes.values()):
        (data.datasets / "data").mkdir(parents=True)
        (data.datasets / "data/text").write_text("old")
        data.pushed.mkdir()
        (data.pushed / "data").write_text("digest" * is_whole)
        show_all(data, {})

    assert seen(shared) == [{"text": "old"} if is_whole else {}] * 2
    assert {path.read_text() for path in data.root.rglob("text")} == {"old"}
    if is_whole:
        ada.train()
        with pytest.raises(WiretrainError, match="an earlier release did not record"):
            ada.push({"text": "new"})
    ada.push({"text": "new"}, push_replace=is_whole)
    assert seen(shared) == [{"text": "old" if is_whole else "new"}] * 2
