"""What a cleaning and a purge remove, and what they name first."""

import os
import shutil
import time

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import JOB_RECORD
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import cleaning
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.run import summary

from . import factories
from .shared_fleet import CHECKPOINT


def held(shared):
    return [run.partition("@")[2] or run for run in shared.nodes["a"].data.runs()]


def test_only_ended_runs_that_their_owners_have_fetched_go(shared, ada, bob):
    fetched = ada.train("1")
    shared.end()
    ada.fetch()
    unfetched = ada.train("2")
    shared.end()
    bob.fetch(unfetched)
    running = ada.train("3")

    bob.clean()

    assert held(shared) == [unfetched, running]
    assert f"its owner has not fetched output/result, output/{CHECKPOINT}" in bob.said
    assert not list(shared.nodes["a"].data.jobs.glob(f"*@{fetched}"))
    jobs = ada.look(summary.jobs)["publish"]["wiretrain_jobs"]["jobs"]
    assert [job["launch"] for job in jobs] == [fetched, unfetched, running]
    with pytest.raises(WiretrainError, match="has been cleaned away"):
        ada.fetch(fetched)


@pytest.mark.parametrize("late", [False, True])
def test_a_file_that_no_fetch_has_brought_keeps_its_run(shared, ada, late):
    launch = ada.train()
    data = shared.nodes["b"].data
    path = (data.current_output if late else data.current_src) / "model.pt"
    shared.end()
    ada.fetch() if late else None
    path.write_text("weights")
    os.utime(path, (0, time.time() + 0.01))
    None if late else ada.fetch()

    ada.clean()
    assert held(shared) == [launch]
    assert f"/{path.name}" in ada.said

    os.utime(path, (0, 0))
    ada.fetch(job_fetch=["output/", "model.pt"])
    ada.clean()
    assert held(shared) == []
    assert not data.current_src.exists()


def test_a_name_gives_up_only_this_folders_results_and_says_which(shared, ada, bob):
    theirs = ada.train()
    shared.end()
    own = bob.train()
    shared.end()

    bob.clean(name="default")

    assert held(shared) == [theirs]
    assert f"Never fetched, and lost with the job 'default' (launch {own}" in bob.said
    bob.clean(launch=theirs)
    assert held(shared) == []


def test_a_run_that_may_go_on_stays(shared, ada, bob):
    stopped = ada.train()
    shared.end("stopped")
    ada.fetch()
    bob.clean()
    assert held(shared) == [stopped]

    ada.train("eval", job_queue=True, job_resume="always")
    ada.clean(name="default")
    assert held(shared) == [stopped]


def test_a_run_that_has_gone_on_since_the_plan_is_left_alone(shared, ada):
    first = ada.train()
    shared.end("failed")
    ada.train()
    node = shared.nodes["a"]

    with pytest.raises(WiretrainError, match="has meanwhile gone on"):
        cleaning.remove_runs(node.state, node.data, {f"default@{first}": first})

    assert held(shared) == [first]


def test_a_purge_names_what_was_never_fetched(shared, ada):
    ada.train("1")
    shared.end()
    ada.fetch()
    launch = ada.train("2")
    shared.end()

    loss, question = ada.purge_question().splitlines()

    assert launch in loss
    assert "output/result" in loss
    assert "DELETE" in question


def test_what_release_0_4_stored_under_a_name_is_its_first_run(shared, ada):
    data, record = shared.nodes["a"].data, factories.job("a", state="succeeded", ended_at=time.time() + 9)
    for path in (data.last("default").path, data.launch("default", record["launch"]).result.path):
        path.parent.mkdir(parents=True, exist_ok=True)
        JOB_RECORD.at(path).write(record)
    data.output("default").mkdir()
    (data.output("default") / "result").write_text("old")
    later = ada.train(job_hosts="a")
    shared.end()

    ada.fetch()
    ada.fetch("1")
    assert ada.fetched() == {"default/earlier/first/a": "old", "default/a": f"ada in {later}"}

    ada.clean()
    assert held(shared) == ["default"]
    ada.clean(launch="1")
    assert held(shared) == []
    assert data.launch("default", later).launch.require()["id"] == later


def test_two_fetches_that_each_bring_a_part_count_together(shared, ada):
    ada.train(job_hosts="a")
    (shared.nodes["a"].data.current_src / "model.pt").write_text("weights")
    shared.end()
    ada.fetch()
    ada.clean()
    assert "job_fetch=output/,src/" in ada.said

    ada.fetch(job_fetch=["model.pt"])
    ada.clean()

    assert held(shared) == []


def test_results_that_were_deleted_here_are_kept_there_and_fetched_again(shared, ada):
    launches = [ada.train(rate, job_queue=True, job_hosts="a") for rate in "12"]
    shared.drain()
    ada.fetch()
    before = ada.fetched()
    shutil.rmtree(ada.results)

    ada.clean()
    ada.fetch()

    assert (held(shared), ada.fetched()) == (launches, before)
