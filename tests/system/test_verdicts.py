"""A job succeeds on evidence, and one that cannot form its world ends at once, with the cause."""

import pytest

from wiretrain_node.workers import remarks

from .pair import supervised

JOINS = "import os, torch.distributed as dist\n{}\ndist.init_process_group('gloo'{})\ndist.barrier()\n"
CRASHES = JOINS.format("", "") + "raise ValueError('planted')"
WITHOUT_A_GPU = "import accelerate, torch\naccelerate.Accelerator().prepare(torch.nn.Linear(1, 1))"
LOOPBACK = "os.environ.update(MASTER_ADDR='localhost')"


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with supervised(tmp_path_factory.mktemp("pair"), real_torch=True) as pair:
        yield pair


def test_a_job_setup_fails_with_any_of_its_lines(pair):
    pair.launch("", setup="ls missing | sort && echo found\necho done")

    job = pair.outcome()

    assert (job["state"], job["detail"][3:]) == ("failed", "job_setup exited with status 2")


def test_a_crash_counts_whatever_the_shell_returns_unless_a_retry_makes_up_for_it(pair):
    script = (
        "import os\nif not os.path.exists('tried'): open('tried', 'w').close(); raise ValueError('planted')"
    )
    worker = "RANK=$NODE_RANK python3 train.py"

    pair.launch(script, shell=f"{worker} 2>&1 | tee log")
    job = pair.outcome()
    assert job["state"] == "failed"
    assert "a worker that it had started has crashed" in job["detail"]
    assert "ValueError: planted" in job["failure"]["output"]

    pair.launch(script, shell=f"rm -f tried; python3 -c 'import absent'; {worker} || {worker}")
    assert pair.outcome()["state"] == "succeeded"


def test_so_does_a_worker_that_a_signal_ends(pair):
    pair.launch("import os; os.kill(os.getpid(), 9)", shell="RANK=$NODE_RANK python3 train.py | tee log")

    assert "a worker that it had started has crashed" in pair.outcome()["detail"]


def test_so_does_one_under_torchrun(real):
    real.launch(CRASHES, shell="torchrun train.py 2>&1 | tee log")

    job = real.outcome()

    assert job["state"] == "failed"
    assert "ValueError: planted" in job["failure"]["output"]


@pytest.mark.parametrize(
    ("script", "shell", "words"),
    [
        ("", "torchrun --node_rank=0 train.py", "b: job_command gives torchrun the node rank 0"),
        (JOINS.format(LOOPBACK, ""), None, "looks for the other ranks at localhost"),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("", "torchrun --nnodes=3 train.py", "waits for 3 hosts, and the job has 2"),
                (JOINS.format("os.environ['MASTER_PORT'] = '12355'", ""), None, ":12355"),
                (JOINS.format("", ", rank=0, world_size=2"), None, "b: the script joins as rank 0 of 2"),
                (JOINS.format(LOOPBACK, ", rank=0, world_size=1"), "python train.py", "within this host"),
                (WITHOUT_A_GPU, None, "a model of its own in each of the 2 workers"),
            ]
        ),
    ],
    ids=["node rank", "address", "hosts", "port", "rank", "own group", "accelerate"],
)
def test_a_world_that_cannot_form_is_refused_and_not_restarted(real, script, shell, words):
    real.launch(script, max_restarts=3, **({"shell": shell} if shell else {}))

    job = real.outcome()

    assert (job["state"], job["reason"], job["attempt"]) == ("failed", "refused", 1)
    assert words in job["detail"]


def test_an_island_that_refuses_its_script_ends_the_job(pair):
    script = """
        import os, time
        from wiretrain_node.patches.events import refuse
        refuse("planted") if os.environ["WIRETRAIN_ISLAND"] == "1" else time.sleep(600)
    """
    pair.launch(script, max_restarts=3, min_nodes=1, islands={"every": 4, "bits": 8, "lead": None})

    job = pair.outcome()

    assert (job["state"], job["detail"], job["restarts"]) == ("failed", "b: planted", [])


def test_compression_that_does_nothing_is_said_while_the_job_runs(pair):
    script = "import time; from wiretrain_node.patches.timing import CLOCK; CLOCK.steps = 1; time.sleep(600)"
    pair.launch(script, env={"WIRETRAIN_COMPRESSION": "fp16"})

    pair.b.wait_for("the remark", lambda status: status["job"].get("notes") == [remarks.UNCOMPRESSED])

    assert remarks.UNCOMPRESSED in pair.b.log
