"""What a run says and refuses when it launches a job, sums one up or shows the status."""

import json
from unittest.mock import Mock

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.published import INVOCATION
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.problems import Problems
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.report import overview
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.run import control, job, summary
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.run.context import Run
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.run.record import Record
from wiretrain.progress import print_blocks

from . import factories

CODE = {"code": "code", "size": 1, "command": ["train.py"], "commit": None, "left_out": [], "warnings": []}


@pytest.fixture
def run_on(tmp_path):
    def make(fleet, surveys, outside=()):
        record = Record(tmp_path / "record")
        record.clear()
        record.start.write({"outside": list(outside), "source": CODE})
        for name, survey in surveys.items():
            record.note_survey(name, survey)
        return Run(
            fleet=fleet,
            record=record,
            console=Mock(),
            check_mode=False,
            in_play=list(surveys),
            outside_play=list(outside),
            inventory_sources=[],
            folder="here:/",
            private_files=list,
            inventory_problems=Problems(),
            inventory_warnings=Problems(),
            is_set_for=lambda host, name: False,
            matching=lambda pattern: pattern.split(","),
        )

    return make


@pytest.fixture
def command(monkeypatch):
    line = {"inventory": ["-i", "f"], "options": ["run", "-i", "f"], "script": ["train.py"]}
    monkeypatch.setenv(INVOCATION, json.dumps(line))


def of_another_release(fleet, hosts):
    surveys = factories.provisioned(fleet)
    for name in hosts:
        surveys[name]["supervisor"]["version"] = "earlier"
    return surveys


def running_on(hosts, fleet, run_on):
    """Surveys in which another release runs the fleet's own job on these hosts."""
    launch = job.plan(run_on(fleet, factories.provisioned(fleet)))["launch"]
    surveys = of_another_release(fleet, hosts)
    same = {"name": launch["name"], "identity": launch["identity"], "terms": launch["terms"]}
    factories.with_job({name: surveys[name] for name in hosts}, **same)
    return surveys


@pytest.mark.parametrize("variables", [{}, {"job_queue": True}])
def test_a_node_of_another_release_is_handed_no_launch(run_on, variables):
    fleet = factories.fleet(**variables)
    run = run_on(fleet, of_another_release(fleet, "b"))

    with pytest.raises(WiretrainError, match=r"^b: its supervisor is from another release.* provision\.yml"):
        job.plan(run)
    run.console.say.assert_not_called()


def test_a_node_of_another_release_outside_the_job_does_not_matter(run_on):
    fleet = factories.fleet(job_hosts="a,c")

    assert list(job.plan(run_on(fleet, of_another_release(fleet, "b")))["orders"]) == ["a", "c"]


def test_no_host_joins_a_job_of_another_release(run_on):
    fleet = factories.fleet(job_min_nodes=2)

    with pytest.raises(WiretrainError, match=r"^a, b: .* another release.* Wait for its job or stop it"):
        job.plan(run_on(fleet, running_on("ab", fleet, run_on)))


def test_a_job_of_another_release_is_attached_to_located_and_stopped(run_on):
    fleet = factories.fleet()
    run = run_on(fleet, running_on("abc", fleet, run_on))

    assert job.plan(run)["action"] == "attach"
    assert list(control.locate(run)["watch"]) == ["a", "b", "c"]
    assert control.stop(run, None, None)["launches"] == ["0001-abcdef"]


def test_a_renamed_host_is_provisioned_before_it_trains(run_on):
    surveys = factories.provisioned(factories.fleet("ab"))
    surveys["new"] = surveys.pop("b")

    with pytest.raises(WiretrainError, match=r"^new: the mesh still knows it as b\. Run provision\.yml"):
        job.plan(run_on(factories.fleet(["a", "new"]), surveys))


def failure_of(run_on, *, answering="abc", outside="", output="", **reason):
    fleet = factories.fleet()
    run = run_on(fleet, {}, outside)
    failure = {"host": "c", "rank": None, "message": "the cause", "output": output, **reason}
    for name in answering:
        run.record.followed[name].write(factories.job(state="failed", detail="c: the cause", failure=failure))
    return summary.summarize(run)["failure"].removeprefix("The job 'default' failed. c: the cause")


@pytest.mark.usefixtures("command")
@pytest.mark.parametrize(
    ("reason", "remedy"),
    [
        ("no_path", ". Run `wiretrain doctor -i f`."),
        ("gpu_lost", ". See `wiretrain status -i f`; the host may need a reboot."),
        ("other_release", ". Run `wiretrain up -i f` with the newest wiretrain."),
        ("nested_launcher", ". Run it through --command instead."),
        ("worker_failed", ""),
    ],
)
def test_a_failure_gets_the_remedy_of_its_reason(run_on, reason, remedy):
    assert failure_of(run_on, reason=reason) == remedy


@pytest.mark.usefixtures("command")
def test_a_jobs_own_output_is_never_reworded(run_on):
    output = "Run provision.yml, or set job_replace=true."

    assert failure_of(run_on, reason="worker_failed", output=output) == f"\n{output}"


@pytest.mark.usefixtures("command")
@pytest.mark.parametrize(
    ("case", "line"),
    [
        ({"reason": "silent", "answering": "ab"}, "c, run `wiretrain run -i f --hosts=a,b train.py`."),
        ({"reason": "no_majority", "answering": "b"}, "a, c, run `wiretrain run -i f --hosts=b train.py`."),
        ({"answering": "ab"}, "c, run `wiretrain run -i f --hosts=a,b train.py`."),
        ({"reason": "silent"}, ""),
        ({"reason": "silent", "answering": "ab", "outside": "c"}, ""),
        ({"reason": "worker_failed", "answering": "ab"}, ""),
    ],
)
def test_the_way_on_without_a_lost_host_is_spelled_out(run_on, case, line):
    assert failure_of(run_on, **case).removeprefix("\nTo go on without ") == line


def test_the_summary_warns_that_the_hosts_which_a_leader_has_lost_may_still_train(run_on):
    run = run_on(factories.fleet(), {})
    failure = {"host": "c", "rank": None, "message": "lost", "output": "", "reason": "silent"}
    run.record.followed["a"].write(factories.job(state="failed", failure=failure, reason="no_majority"))

    assert "and still be training. See status.yml before" in summary.summarize(run)["failure"]


def test_a_playbook_and_the_command_show_one_status(run_on, capsys):
    fleet = factories.fleet()
    surveys = factories.with_job(factories.provisioned(fleet), detail="step 3", left_out={"c": "it hung"})
    peer = {"handshake_age_s": 1, "received_bytes": 2_500_000, "sent_bytes": 900, "path": "direct"}
    surveys["a"]["supervisor"]["tunnel"]["peers"] = {"b": peer}
    surveys["b"]["supervisor"] = None
    run = run_on(fleet, surveys)

    print_blocks(overview.status(summary.status(run)["publish"]["wiretrain_status"]))

    for text in (run.console.say.call_args.args[0], capsys.readouterr().out):
        lines = {" ".join(line.split()) for line in text.splitlines()}
        assert lines >= {
            "a 0 10.100.10.1 kernel - 1/1 1 direct 2.5 MB / 0.9 kB",
            "b 1 10.100.10.2 down - - - -",
            "Job 'default': running (step 3)",
            "Launch 0001-abcdef by ada@laptop",
            "To take c back, run readmit.yml.",
        }
