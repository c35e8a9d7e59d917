import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import launch, succession, tenants

from .factories import GIB, fleet, folder, job, provisioned, settings, with_job


def planned(hosts=None, surveys=None, *, code="code", started_by="ada@laptop", recipe="recipe"):
    hosts = hosts or fleet()
    surveys = surveys or provisioned(hosts)
    for survey in surveys.values():
        survey["node"]["recipe"] = recipe
    origin = launch.Origin(code=code, started_by=started_by, folder="here:/", commit=None, token="abcdef")
    return launch.plan_launch(hosts, surveys, launch.command(hosts.settings, {"gpt.py", "b.py"}), origin)


def decision(surveys, **variables):
    return succession.decide(planned(), settings(**variables), surveys)[0]


def after(state, *, same=True):
    return with_job(provisioned(fleet()), state=state, identity=planned()["identity"] if same else "other")


@pytest.mark.parametrize(
    ("state", "same", "variables", "action"),
    [
        ("starting", True, {}, "attach"),
        ("running", True, {"job_rerun": True, "job_replace": True}, "attach"),
        ("running", False, {"job_replace": True}, "launch"),
        ("failed", True, {}, "launch"),
        ("unknown", True, {}, "launch"),
        ("succeeded", True, {}, "nothing"),
        ("stopped", True, {}, "nothing"),
        ("succeeded", True, {"job_rerun": True}, "launch"),
        ("succeeded", False, {}, "launch"),
    ],
)
def test_decision(state, same, variables, action):
    assert decision(after(state, same=same), **variables) == action


def test_other_running_job_is_refused_by_name():
    with pytest.raises(WiretrainError, match=r"'default' \(launch 0001-abcdef, by ada@laptop\).*job_replace"):
        decision(after("running", same=False), job_rerun=True)


def test_launch_that_reached_only_some_nodes_is_made_again():
    surveys = after("starting")
    surveys["c"]["job"] = None

    assert decision(surveys) == "launch"


def test_host_added_during_a_job_does_not_keep_anyone_from_attaching():
    assert decision(provisioned(fleet("abcn")) | after("running")) == "attach"


def test_job_stays_done_after_one_of_another_name():
    surveys = after("succeeded")
    for survey in surveys.values():
        survey["job"] = job(name="other", launch="0007-abcdef", number=7, state="failed")

    assert decision(surveys) == "nothing"
    assert planned(surveys=surveys)["id"] == "0008-abcdef"


def test_leader_is_believed_unless_it_does_not_know():
    assert tenants.best_record({"a": job(), "b": job(state="succeeded")})["state"] == "running"
    assert tenants.best_record({"a": job(state="unknown"), "b": job(state="failed")})["state"] == "failed"


@pytest.mark.parametrize(
    "variables",
    [
        {"job_name": "other"},
        {"job_script": "b.py"},
        {"job_args": "--steps 2"},
        {"job_setup": "make data"},
        {"job_torchrun_args": "--tee 3"},
        {"host_vars": {"b": {"job_env": {"A": "1"}}}},
    ],
)
def test_identity_covers_what_is_run(variables):
    assert planned(fleet(**variables))["identity"] != planned()["identity"]


def test_identity_covers_code_and_image():
    assert len({planned(**change)["identity"] for change in ({}, {"code": "new"}, {"recipe": "new"})}) == 3


def test_identity_leaves_out_secrets_members_and_how_it_is_run():
    other = fleet(
        "cnab",
        coordinator="hub",
        job_secrets={"TOKEN": "hunter2"},
        job_script="./gpt.py",
        job_procs=2,
        job_timeout=60,
        job_wait=False,
        job_fetch="*.pt",
    )

    new = planned(other, started_by="bob@desk")

    assert new["identity"] == planned()["identity"]
    assert "hunter2" not in repr(new)


def test_unequal_hosts_get_a_worker_for_each_gpu_and_the_coordinator_leads():
    counts = {"a": {"node_gpus": 1}, "b": {"node_gpus": 8, "job_procs": 2}}

    new = planned(fleet("abc", coordinator="hub", node_gpus=4, host_vars=counts))

    assert [node["procs"] for node in new["nodes"].values()] == [1, 2, 4, 0]
    assert (sum(node["procs"] for node in new["nodes"].values()), new["leader"]) == (7, "hub")


@pytest.mark.parametrize(
    ("variables", "command"),
    [
        ({"job_module": "pkg.train", "job_args": "-m x"}, ["-m", "pkg.train", "-m", "x"]),
        ({"job_script": "/opt/train.py"}, ["/opt/train.py"]),
        ({"job_script": "made.py", "job_setup": "make"}, ["made.py"]),
        ({"job_script": "-c.py"}, ["./-c.py"]),
    ],
)
def test_command(variables, command):
    assert launch.command(settings(**variables), {"-c.py"}) == command


@pytest.mark.parametrize(("script", "advice"), [(None, "set job_script"), ("x.py", "needs job_include")])
def test_script_must_be_among_the_files(script, advice):
    with pytest.raises(WiretrainError, match=advice):
        launch.command(settings(job_src="code", job_script=script), {"gpt.py"})


def test_every_unready_host_is_named_at_once():
    hosts = fleet("abcdefg", node_gpus=2)
    surveys = provisioned(hosts)
    launch.check_ready(hosts, surveys, code_bytes=GIB)
    del surveys["b"]
    surveys["c"]["data_dir"] = folder(free_bytes=2 * GIB)
    surveys["d"]["data_dir"] = folder(writable=False)
    surveys["e"]["node"]["visible_gpus"] = 0
    surveys["f"]["supervisor"] = None
    surveys["g"]["node"]["gpus"] = 0

    with pytest.raises(WiretrainError) as refusal:
        launch.check_ready(hosts, surveys, code_bytes=GIB)

    assert [line.partition(". ")[0] for line in str(refusal.value).splitlines()] == [
        "b: the job needs it, and it is not available",
        "c: its data folder is nearly full, with 2048 MiB free",
        "d: its data folder cannot be written",
        "e: torch 2.13.0 finds 0 of its 2 GPUs",
        "f: its node is not running",
        "g: its node was made with another node_gpus",
    ]


def test_link_left_pending_by_a_limited_run_stops_the_launch():
    surveys = provisioned(fleet("abc")) | {"b": provisioned(fleet("ab"))["b"]}

    with pytest.raises(WiretrainError, match="the link b <-> c is not set up"):
        launch.check_ready(fleet("abc"), surveys, code_bytes=0)


def test_volumes_that_workers_may_write_are_warned_of():
    hosts = fleet(node_volumes=["/scratch:/scratch", "/sets:/data:ro"])
    surveys = provisioned(hosts)
    surveys["a"]["unwritable_mounts"] = ["/scratch"]
    surveys["b"]["volumes"] = dict.fromkeys(["/scratch", "/sets"], folder(free_bytes=0))

    assert [line.partition(".")[0] for line in launch.warnings(hosts, surveys)] == [
        "a: the workers cannot write to /scratch",
        "b: the volume /scratch is nearly full",
    ]
