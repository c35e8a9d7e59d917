"""The planning of a push and of job_command, and the list of launches."""

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import (
    datasets,
    history,
    launch,
    recovery,
    spreading,
)
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.problems import Problems
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer import upload

from .factories import GIB, fleet, job, provisioned, settings, survey


@pytest.mark.parametrize(("count", "rounds"), [(1, 0), (2, 1), (3, 2), (8, 3), (2000, 11)])
def test_each_host_copies_once_from_one_that_is_whole_and_otherwise_idle(count, rounds):
    hosts, whole = [str(number) for number in range(count)], ["0"]
    found = spreading.rounds(hosts)
    for copies in found:
        assert set(copies.values()) <= set(whole)
        assert len(set(copies.values())) == len(copies)
        whole += copies

    assert (whole, len(found)) == (hosts, rounds)


def test_only_what_a_host_lacks_needs_room():
    files = {"kept": [9 * GIB, 1], "changed": [GIB, 2]}
    held = {"kept": [9 * GIB, 1], "changed": [GIB, 1], "gone%20now": [1, 1]}
    rooms = {
        "new": spreading.compare(files, {"files": {}, "staged_bytes": 0, "free_bytes": 9 * GIB}),
        "old": spreading.compare(files, {"files": held, "staged_bytes": 0, "free_bytes": 2 * GIB}),
    }
    problems = Problems()

    spreading.check_room("text", rooms, problems)

    assert problems.lines() == [
        "new: text needs 11.0 GB more, and 9.7 GB are free. Make room with clean.yml, or set node_data_dir."
    ]
    assert (spreading.order(rooms), rooms["old"]["deleted"]) == (["old", "new"], ["gone now"])


def test_a_dataset_is_measured_with_what_its_outward_links_lead_to(tmp_path):
    def measured():
        found = upload.scan(folder, include=[], leave_out=())
        sizes = [size for size, _ in found["files"].values() if size]
        return sum(sizes), len(sizes), found["follows_links"]

    (folder := tmp_path / "set").mkdir()
    with pytest.raises(WiretrainError, match="has no files"):
        measured()

    (tmp_path / "blob").write_bytes(bytes(5000))
    (folder / "a").symlink_to("../blob")
    (folder / "inner").symlink_to("a")
    assert measured() == (5000, 1, False)

    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/c").symlink_to("../blob")
    (folder / "cache").symlink_to(tmp_path / "snapshot")
    assert measured() == (15000, 3, True)

    (folder / "b").symlink_to("../gone")
    with pytest.raises(WiretrainError, match=r"cannot be read in full.*set/b"):
        measured()


def test_a_launch_warns_of_a_dataset_that_is_not_whole_or_not_the_same():
    def holding(version, number):
        return {"text": {"current": version, "versions": {version: {"source": None, "number": number}}}}

    held = {"a": holding("new", 2), "b": holding("old", 1), "c": {"half": datasets.NOTHING}}

    assert datasets.choose(held, "--data /job/data/text2") == (
        {"text": "new"},
        [
            "No push of half has finished, so there is no /job/data/half. Push it again.",
            "b, c: lacks the last push of text, and so has no /job/data/text. Push it again.",
        ],
    )


def test_launches_are_listed_oldest_first_as_their_leaders_know_them():
    first, second = job(state="failed"), job(launch="0002-a", number=2)
    third = job(launch="0003-a", number=3, name="sweep")
    surveys = {
        "b": survey("b", history=[third, first | {"state": "stopped"}], job=third),
        "a": survey("a", history=[second, first]),
    }

    jobs = history.launches(surveys)

    assert [each["state"] for each in history.document(jobs)["jobs"]] == ["failed", "unknown", "running"]
    assert [history.find(jobs, word)["number"] for word in ("2", "0002", "0003-a")] == [2, 2, 3]
    with pytest.raises(WiretrainError, match="no launch 4"):
        history.find(jobs, "4")


@pytest.mark.parametrize(
    ("command", "shell"),
    [
        ("torchrun a.py\n", 'torchrun a.py "$@"'),
        ('a "$@" | tee log', 'a "$@" | tee log'),
        ("a | tee log", None),
        ("bash -lc 'a'", None),
    ],
)
def test_resume_arguments_go_where_they_surely_belong(command, shell):
    variables = {"job_command": command, "job_checkpoint_dir": "out", "job_resume_args": "--resume"}
    mistakes = list(recovery.mistakes(settings(**variables), trainers=1))
    hosts = fleet(**variables)
    planned = launch.plan_launch(
        hosts,
        provisioned(hosts),
        [],
        launch.Origin(code="", started_by="", folder="here:/", commit=None, token=""),
    )

    assert (None if mistakes else planned["shell"]) == shell
