"""job_command with real launchers, and job_notify."""

import json
import re
from pathlib import Path

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.host import launches
from wiretrain_node.workers import remarks

from ..waiting import wait_for
from .pair import supervised

PROGRAMS = Path(__file__).parent / "programs"
ADDS_UP = """
    import os, signal, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.ones(1)).backward()
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    print("rank", dist.get_rank(), "of", dist.get_world_size(), "has", total.item(), flush=True)
    dist.barrier()
    if "--stay" in sys.argv:
        assert os.environ["WIRETRAIN_ATTEMPT"] != "1" or dist.get_rank() == 0, "planted"
        signals = []
        signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
        print("staying", flush=True)
        while not signals:
            time.sleep(0.05)
        time.sleep(1)
        print("signals", len(signals))
    os._exit(0)
"""


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with supervised(tmp_path_factory.mktemp("pair"), real_torch=True) as pair:
        yield pair


def test_a_plain_command_gets_its_place_its_secrets_and_the_resume_arguments(pair):
    shell = (
        'echo "$NODE_RANK/$NNODES $NPROC_PER_NODE $MASTER_ADDR $TOKEN [$*]"; mkdir -p out; echo 7 >out/a.json'
    )
    settings = {"shell": shell, "checkpoint_dir": "/job/src/out", "resume_args": ["--from", "a b"]}
    for arguments in ("", "--from a b"):
        pair.launch("", secrets={"TOKEN": "sesame"}, **settings)
        job = pair.outcome()

        assert job["state"] == "succeeded"
        assert f"rank1 1/2 1 10.100.10.1 ******** [{arguments}]\n" in pair.b.log
        assert any("each host may have worked alone" in note for note in job["notes"])


def test_a_bare_torchrun_joins_one_world_and_is_restarted_compressed_and_stopped(real):
    (real.code / "go.sh").write_text("set -e\ntorchrun train.py --stay\n")
    real.launch(ADDS_UP, shell="sh go.sh", max_restarts=1, env={"WIRETRAIN_COMPRESSION": "fp16"})
    real.b.await_log("staying")
    wait_for(lambda: "staying" in real.a.log.partition("attempt 2")[2], "the second attempt")

    launches.stop(real.a.state, "on request", check_mode=False)

    job = real.outcome()
    assert (job["state"], job["restarts"][0]["cause"]) == ("stopped", "b: job_command exited with status 1")
    assert real.b.log.count("rank1 rank 1 of 2 has 3") == 2
    assert "job_compression sends gradients as" in real.a.log
    assert "signals 1" in real.b.log


def test_a_torchrun_that_is_told_to_use_c10d_joins_too(real):
    real.launch(
        ADDS_UP, shell="torchrun --rdzv_backend=c10d --rdzv_endpoint=$MASTER_ADDR:$MASTER_PORT train.py"
    )

    job = real.outcome()

    assert (job["state"], job.get("notes")) == ("succeeded", None)
    assert "rank 1 of 2 has 3" in real.b.log


@pytest.mark.parametrize(
    ("script", "settings", "words"),
    [
        (ADDS_UP, {"shell": "torchrun --standalone train.py || true"}, "does not span the job's 2 hosts"),
        ("import os; os.system('torchrun --standalone inner.py')", {}, "the script starts torchrun itself"),
    ],
    ids=["command", "script"],
)
def test_a_torchrun_that_would_train_alone_is_refused_even_if_its_failure_is_ignored(
    real, script, settings, words
):
    real.launch(script, **settings)

    job = real.outcome()

    assert job["state"] == "failed"
    assert words in job["detail"]


def test_hosts_may_work_alone_on_purpose(real):
    real.launch(ADDS_UP, shell="torchrun --standalone train.py", env={"WIRETRAIN_SEPARATE_WORLDS": "1"})

    job = real.outcome()

    assert (job["state"], job.get("notes")) == ("succeeded", None)
    assert "rank1 rank 0 of 1 has 1" in real.b.log


def test_the_summary_says_when_a_script_joins_no_group_and_compresses_nothing(real):
    for script, notes in (("pass", [remarks.ALONE, remarks.UNCOMPRESSED]), (ADDS_UP, [])):
        real.launch(script, env={"WIRETRAIN_COMPRESSION": "fp16"})
        assert real.outcome().get("notes", []) == notes


ACCELERATE = (
    "ACCELERATE_USE_CPU=1 accelerate launch --multi_gpu --num_machines $NNODES --machine_rank $NODE_RANK"
    " --num_processes $((NNODES * NPROC_PER_NODE)) --main_process_ip $MASTER_ADDR"
    " --main_process_port $MASTER_PORT train.py"
)


@pytest.mark.long
@pytest.mark.parametrize(
    ("program", "shell"),
    [
        ("accelerate_mean.py", ACCELERATE),
        ("lightning_mean.py", "python train.py --nodes $NNODES"),
        ("lightning_mean.py", "torchrun train.py --nodes $NNODES"),
    ],
)
def test_accelerate_and_lightning_train_as_one(real, program, shell):
    real.launch((PROGRAMS / program).read_text(), shell=shell)

    job = real.outcome()

    assert (job["state"], job.get("notes")) == ("succeeded", None), job
    # Each rank pulls the weight towards its own number, so only their joint gradient ends between them.
    assert [re.findall(r"weight (\S+)", each.log) for each in real] == [["0.50"], ["0.50"]]


@pytest.mark.long
def test_accelerate_without_the_hosts_is_not_passed_off_as_one_job(real):
    real.launch((PROGRAMS / "accelerate_mean.py").read_text(), shell="accelerate launch --cpu train.py")

    assert "each host may have worked alone" in real.outcome()["notes"][0]


def test_restarts_and_the_end_are_told_and_a_hanging_notification_holds_up_nothing(pair):
    notify = 'echo "$WIRETRAIN_JOB $WIRETRAIN_STATE $TOKEN: $WIRETRAIN_REASON" >>/job/home/told; '
    notify += '[ $WIRETRAIN_STATE = restarting ] && sleep 600; echo "said $TOKEN"; exit 3'
    script = "import os; exit(os.environ['WIRETRAIN_ATTEMPT'] + os.environ['RANK'] == '11')"
    pair.launch(script, notify=notify, max_restarts=1, secrets={"TOKEN": "sesame"})

    assert pair.outcome()["state"] == "succeeded"

    pair.a.await_log("notify job_notify exited with status 3")
    assert "notify said ********" in pair.a.log
    assert (pair.a.data.home / "told").read_text().splitlines() == [
        "default restarting sesame: b: rank 1 exited with status 1",
        "default succeeded sesame: all workers finished",
    ]
    assert pair.a.node.succeeds("pgrep", "--full", "^sleep 600")
    assert not (pair.b.data.home / "told").exists()


def test_a_node_that_is_recreated_under_a_job_names_its_user_again_and_tells_the_end(pair):
    pair.launch("import time; time.sleep(600)", notify="echo $WIRETRAIN_STATE for $USER", user="54321:54321")
    pair.a.await_job("running")

    pair.a.restart()

    pair.a.await_log("notify failed for wiretrain54321")
    assert pair.outcome()["reason"] == "node_restarted"


def test_the_next_launch_finds_torchrun_loaded_and_gives_it_its_own_environment(pair):
    def standby():
        return pair.a.node.run("sh", "-c", "pgrep --full 'patches/[t]orchrun.py'; true").split()

    script = "import os; print('under', open(f'/proc/{os.getppid()}/stat').read().split()[3], os.getenv('A'))"
    pair.launch(script, secrets={"A": "old"})
    pair.outcome()
    (loaded,) = wait_for(standby, "a torchrun on standby")

    pair.launch(script)
    pair.outcome()
    assert f"under {loaded} None" in pair.a.log

    (loaded,) = wait_for(standby, "another")
    pair.launch(script, env={"TORCH_CPP_LOG_LEVEL": "INFO"})
    assert pair.outcome()["state"] == "succeeded"
    assert f"under {loaded} " not in pair.a.log


def test_a_progress_bar_is_published_and_only_its_end_is_logged(pair):
    pair.launch(
        """
        import os, time
        for step in range(1000):
            print(f"\\r{step} of 1000", end="")
        while not os.path.exists("go"):
            time.sleep(0.05)
        print("\\rdone")
        """
    )
    bars = pair.a.data.launch("default", "0001-test").bars
    wait_for(lambda: bars.exists() and json.loads(bars.read_text()) == {"rank0": "999 of 1000"}, "the bar")
    for each in pair:
        each.await_job("running")
        (each.data.current_src / "go").touch()

    pair.outcome()

    assert re.findall(r"rank0 (.*)", pair.a.log)[-1:] == ["done"]
    assert pair.a.log.count("of 1000") < 3
