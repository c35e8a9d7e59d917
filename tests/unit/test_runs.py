"""Which run a launch gets, and which launches the verbs mean."""

import json

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.run import control, summary
from wiretrain_node.workers import sync, workspace

from .shared_fleet import CHECKPOINT


def found_by(shared, launch, host="a"):
    return shared.nodes[host].found[launch][0]


def test_two_projects_under_one_name_have_a_run_each_and_fetch_their_own(shared, ada, bob):
    first = ada.train()
    shared.end()
    second = bob.train()
    shared.end()

    ada.fetch()

    assert found_by(shared, second) == {}
    assert set(ada.fetched().values()) == {f"ada in {first}"}
    assert (ada.logs(), bob.logs(), ada.train()) == (first, second, "nothing")


@pytest.mark.parametrize("ending", ["failed", "stopped"])
def test_a_changed_job_asks_before_it_takes_or_leaves_a_checkpoint(shared, ada, ending):
    ada.train("--lr=1")
    shared.end(ending)

    with pytest.raises(WiretrainError, match=r"its command was `train.py --lr=1`.*=always.*=never"):
        ada.train("--lr=2")
    fresh = ada.train("--lr=2", job_resume="never")
    shared.end(ending)
    resumed = ada.train("--lr=3", job_resume="always")

    assert (found_by(shared, fresh), found_by(shared, resumed)) == ({}, {CHECKPOINT: "ada --lr=2"})


def test_the_question_says_if_the_checkpoint_is_another_folders(shared, ada, bob):
    ada.train("--lr=1")
    shared.end("failed")

    with pytest.raises(WiretrainError, match=r"which was launched from \S*ada, "):
        bob.train("--lr=2")


def test_a_replacement_asks_before_it_stops_anything(shared, ada):
    running = ada.train("--lr=1")

    with pytest.raises(WiretrainError, match="which is running and has a checkpoint"):
        ada.train("--lr=2", job_replace=True)

    assert list(shared.unfinished()) == [running]


def test_the_same_job_goes_on_whoever_has_used_its_name_since(shared, ada, bob):
    ada.train()
    shared.end("failed")
    bob.train(job_resume="never")
    shared.end()

    assert found_by(shared, ada.train()) == {CHECKPOINT: "ada"}


def test_a_queued_sweep_has_a_result_for_each_rate_and_one_fetch_brings_all(shared, ada):
    launches = [ada.train(rate, job_queue=True, job_hosts="a") for rate in ("0.1", "0.2", "0.3")]
    shared.drain()

    ada.fetch()

    assert ada.fetched() == {
        f"default/earlier/{launches[0]}/a": f"ada 0.1 in {launches[0]}",
        f"default/earlier/{launches[1]}/a": f"ada 0.2 in {launches[1]}",
        "default/a": f"ada 0.3 in {launches[2]}",
    }
    label = json.loads((ada.results / f"default/earlier/{launches[1]}/run.json").read_text())
    assert label["command"] == "train.py 0.2"
    assert [ada.said.count(f"It ran train.py {rate}") for rate in ("0.1", "0.2", "0.3")] == [1, 1, 1]


def test_a_queued_launch_is_judged_when_it_starts(shared, ada):
    ada.train("first", job_queue=True)
    second = ada.train("second", job_queue=True, job_resume="always")

    shared.drain()

    assert found_by(shared, second)[CHECKPOINT] == "ada first"


def test_launches_that_share_a_run_overwrite_nothing_that_is_not_fetched(shared, ada):
    launches = [ada.train(rate, job_queue=True, job_hosts="a", job_resume="always") for rate in "123"]
    shared.drain()

    ada.fetch()

    assert ada.fetched() == {
        f"default/earlier/before-{launches[1]}/a": f"ada 1 in {launches[0]}",
        f"default/earlier/before-{launches[2]}/a": f"ada 2 in {launches[1]}",
        "default/a": f"ada 3 in {launches[2]}",
    }
    assert not list(shared.nodes["a"].data.jobs.glob("*/earlier"))


def test_a_newer_run_takes_the_top_of_the_results_and_an_older_one_returns_there(shared, ada):
    first = ada.train("1", job_hosts="a")
    shared.end("failed")
    ada.fetch()
    (ada.results / "default/notes.md").write_text("mine")
    second = ada.train("2", job_hosts="a", job_resume="never")
    shared.end()
    ada.fetch()
    assert f"are now in {ada.results}/default/earlier/{first}" in ada.said

    third = ada.train("1", job_hosts="a")
    shared.end()
    ada.fetch()

    assert ada.fetched() == {
        f"default/earlier/{second}/a": f"ada 2 in {second}",
        "default/a": f"ada 1 in {third}",
    }
    assert sorted(path.name for path in (ada.results / "default/a/logs").iterdir()) == [first, third]
    assert (ada.results / "default/notes.md").exists()


def test_a_script_that_misses_an_earlier_runs_file_is_told_and_then_gets_that_run(shared, ada):
    trained = ada.train("train")
    shared.end()
    ada.train("eval")
    node = shared.nodes["a"]

    def missed(path):
        output = f"  File 'result'\nFileNotFoundError: [Errno 2] No such file or directory: '{path}'"
        return workspace.missed_file(node.data, node.order["launch"], output)

    assert missed("/job/output/other") is missed("train.py") is missed("/etc/passwd") is None
    assert (
        missed("../output/result")
        == f"../output/result is in the run of launch {trained}, and this is a new run."
    )
    failure = {"host": "a", "rank": 0, "message": "", "output": "", "missed": missed("/job/output/result")}
    for each in shared.nodes.values():
        (each.data.current_output / CHECKPOINT).unlink()
    shared.end("failed", failure=failure)
    ada.look(summary.status)
    assert "To work in that one, set job_resume=always." in ada.said

    assert found_by(shared, ada.train("eval", job_resume="always"))["result"] == f"ada train in {trained}"


def test_stop_by_name_takes_only_this_folders_launch_however_often_it_is_run(shared, ada, bob):
    running, waiting = ada.train(), bob.train(job_queue=True)

    bob.stop("default")

    assert f"(launch {waiting}" in bob.said
    for name in ("default", None):
        with pytest.raises(
            WiretrainError, match=f"of this folder is running, and 'default' .launch {running}"
        ):
            bob.stop(name)
    assert list(shared.unfinished()) == [running]
    bob.stop(launch=running)
    assert not shared.unfinished()


def test_a_bare_stop_stops_one_launch_and_names_it(shared, ada):
    running, *queued = [ada.train(rate, job_queue=rate != "1") for rate in "123"]

    ada.stop()

    assert f"Stopping the job 'default' (launch {running}" in ada.said
    assert list(shared.unfinished()) == queued
    with pytest.raises(WiretrainError, match="several jobs"):
        ada.stop()
    ada.stop("default")
    assert not shared.unfinished()


def test_a_folder_that_has_launched_nothing_takes_over_the_only_job(shared, ada, bob):
    launch = ada.train()

    assert bob.logs() == launch
    bob.stop()

    assert not shared.unfinished()


@pytest.mark.parametrize("hosts", ["b", 1])
def test_a_replacement_on_other_hosts_leaves_a_colleagues_job_of_that_name(shared, ada, bob, hosts):
    theirs = ada.train(job_hosts="a")

    own = bob.train(job_hosts=hosts, job_replace=True)

    assert list(shared.unfinished()) == [theirs, own]
    assert bob.train(job_hosts=hosts) == "attach"
    jobs = bob.look(lambda run: control.show_stacks(run, None))["publish"]["wiretrain_stacks"]["jobs"]
    assert [own in job for job in jobs] == [True]


def test_a_folder_whose_launch_is_still_queued_fetches_no_one_elses(shared, ada, bob):
    ada.train()
    bob.train(job_queue=True)

    for verb in (bob.fetch, bob.logs):
        with pytest.raises(WiretrainError, match="Nothing of this folder has begun yet"):
            verb()


def test_a_fetch_after_a_teardown_brings_this_folders_latest(shared, ada):
    ada.train(job_name="default")
    shared.end()
    latest = ada.train(job_name="other")
    shared.end()
    for node in shared.nodes.values():
        node.record = node.order = None
        node.state.order.delete()

    assert ada.logs() == latest
    ada.fetch()
    assert ada.fetched()["other/a"] == f"ada in {latest}"


def test_remarks_reach_a_user_who_has_not_watched(shared, ada):
    ada.train(job_queue=True)
    shared.advance_queue()
    shared.end(notes=["job_compression did nothing."], warning="the disk is slow")

    for verb in (ada.fetch, ada.logs, lambda: ada.look(summary.status), lambda: ada.look(summary.jobs)):
        verb()
        assert "job_compression did nothing.\nWarning: the disk is slow" in ada.said


def test_twenty_runs_hold_one_copy_of_the_code(shared, ada):
    (ada.src / "pkg").mkdir()
    (ada.src / "pkg/large.py").write_text("#" * 5000)
    data = shared.nodes["a"].data
    for number in range(20):
        ada.train(str(number), job_hosts="a")
        (data.current_src / "written").write_text(str(number))
        shared.end()

    assert [path.relative_to(data.root).parts[0] for path in data.root.rglob("large.py")] == ["src"]
    assert len(list(data.root.rglob("written"))) == 20
    assert len(list(data.blobs.iterdir())) == 3


@pytest.mark.parametrize("trouble", ["left on the host", "a launch that never trained"])
def test_a_result_that_has_not_arrived_outlives_the_launches_after_it(shared, ada, monkeypatch, trouble):
    data, again = shared.nodes["a"].data, {"job_hosts": "a", "job_resume": "always"}
    ada.train("1", job_hosts="a")
    (data.current_src / "model.pt").write_text("first")
    shared.end()
    if trouble == "left on the host":
        ada.fetch()
    else:
        with monkeypatch.context() as patch:
            patch.setattr(sync, "keep_results", lambda *_: None)
            ada.train("2", **again)
        shared.end("failed", attempt=0)

    ada.train("2", **again)
    (data.current_src / "model.pt").write_text("second")
    shared.end()
    ada.fetch(job_fetch=["model.pt"])

    assert sorted(path.read_text() for path in ada.results.rglob("model.pt")) == ["first", "second"]


def test_a_new_run_takes_no_weights_from_a_checkpoint_folder_that_runs_share(shared, ada, tmp_path):
    (folder := tmp_path / "home").mkdir()
    ada.train("1", job_checkpoint_dir=str(folder))
    (folder / "ckpt.pt").write_text("weights")
    shared.end("failed")
    ada.train("1", job_checkpoint_dir=str(folder))
    shared.end()

    with pytest.raises(WiretrainError, match="holds files that are not this run's"):
        ada.train("2", job_checkpoint_dir=str(folder))


def test_a_folder_that_has_cleaned_up_does_not_resume_a_colleagues_run(shared, ada, bob):
    for user in (ada, bob):
        user.train()
        shared.end()
    bob.clean(name="default")

    assert found_by(shared, bob.train(job_resume="always")) == {}


def test_a_fresh_start_replaces_the_same_job_only_on_request(shared, ada):
    ada.train()

    assert ada.train(job_resume="never") == "attach"
    assert "Not applied to the running job: the change of job_resume" in ada.said
    assert found_by(shared, ada.train(job_resume="never", job_replace=True)) == {}


def test_a_number_of_hosts_means_those_that_have_the_runs_files(shared, ada):
    ada.train("1", job_hosts="b")
    shared.end("failed")
    ada.train("2", job_hosts="a", job_resume="never")
    shared.end("failed")

    assert found_by(shared, ada.train("1", job_hosts=1), "b") == {CHECKPOINT: "ada 1"}


def test_a_job_that_is_done_says_if_its_data_has_changed(shared, ada):
    ada.push({"text": "1"})
    ada.train()
    shared.end()
    ada.push({"text": "2"})

    assert ada.train() == "nothing"
    assert "The dataset data has been pushed anew" in ada.said


def test_a_stranger_to_two_folders_launches_must_say_which_to_stop(shared, ada, bob):
    ada.train()
    bob.train(job_queue=True)

    with pytest.raises(WiretrainError, match="several jobs"):
        shared.user("renamed").stop()
