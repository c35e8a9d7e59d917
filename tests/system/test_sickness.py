"""Real processes that hang, crash or only take long, under real supervisors."""

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.host import launches

from ..waiting import wait_for
from .pair import supervised

HANGS = """
    import ctypes, os, threading, time
    def load_batch(password="hunter2"):
        {how}
    def all_reduce():
        time.sleep(600)
    def spin(libc):  # A stand-in for a library's wait for the GPU.
        libc.pthread_spin_init(lock := ctypes.byref(ctypes.c_int()), 0)
        while True:
            libc.pthread_spin_lock(lock)
    spin.__code__ = spin.__code__.replace(co_filename="torch/cuda/__init__.py")
    # torch's own, as far as a look at the stack can tell.
    all_reduce.__code__ = all_reduce.__code__.replace(co_filename="torch/distributed/distributed_c10d.py")
    if os.environ["WIRETRAIN_ATTEMPT"] == "1":
        load_batch() if os.environ["RANK"] == "1" else all_reduce()
"""


@pytest.mark.parametrize(
    "how",
    ["threading.Event().wait()", "spin(ctypes.CDLL(None))", "ctypes.PyDLL(None).system(b'sleep 600')"],
    ids=["asleep", "spinning in C", "in C, with the GIL"],
)
def test_a_hang_is_warned_of_with_its_stack_and_then_restarted(pair, how):
    pair.launch(HANGS.format(how=how), stall_timeout=12, max_restarts=1, notify="echo told $WIRETRAIN_STATE")

    stall = pair.a.wait_for("a stall", lambda status: "stall" in (status["job"] or ()))["job"]["stall"]
    job = pair.outcome()

    assert (stall["host"], stall["rank"]) == ("b", 1)
    assert (job["state"], job["attempt"]) == ("succeeded", 2)
    assert job["restarts"][0]["cause"].startswith("b: rank 1 has made no progress for 12 s")
    assert "train.py:4 load_batch" in job["restarts"][0]["cause"]
    assert "told stalled" in pair.a.log
    assert "hunter2" not in pair.a.log


def test_a_long_evaluation_save_download_and_compilation_are_no_stall(pair):
    pair.launch(
        """
        import os, socket, subprocess, sys, time
        def spend(work, pause=0.1):
            until = time.monotonic() + 7
            while time.monotonic() < until:
                work(), time.sleep(pause)
        if os.environ["RANK"] == "0":
            server = socket.create_server(("127.0.0.1", 0))
            sender, receiver = socket.create_connection(server.getsockname()), server.accept()[0]
            spend(lambda: sum(range(10**6)), pause=0.01)
            spend(lambda: open("model.pt", "wb").write(bytes(10**5)))
            spend(lambda: (sender.send(bytes(10**4)), receiver.recv(10**5)))
            spend(lambda: subprocess.run([sys.executable, "-S", "-c", "sum(range(10**7))"]))
        """,
        stall_timeout=5,
    )

    assert pair.outcome()["state"] == "succeeded"


def test_a_host_that_keeps_crashing_is_left_out_until_it_is_taken_back(pair):
    pair.launch(
        """
        import os, time
        assert os.environ["WIRETRAIN_HOST"] == "a" or os.path.exists("mended")
        while os.environ["WORLD_SIZE"] == "1" or os.environ["WIRETRAIN_ATTEMPT"] in "12":
            time.sleep(0.1)
        """,
        min_nodes=1,
        max_restarts=5,
    )

    def is_alone(status):
        return status["job"] and (status["job"]["state"], list(status["job"]["nodes"])) == ("running", ["a"])

    job = pair.a.wait_for("a to go on alone", is_alone)["job"]
    assert (job["left_out"], job["restarts_left"]) == ({"b": "rank 1 exited with status 1"}, 3)
    assert "Going on without b" in job["restarts"][-1]["cause"]

    (pair.b.data.current_src / "mended").touch()
    launches.readmit(pair.a.state, ["b"])

    job = pair.outcome()
    assert (job["state"], list(job["nodes"])) == ("succeeded", ["a", "b"])


def test_a_preparation_without_progress_has_a_deadline(pair):
    pair.launch("", setup='[ "$WIRETRAIN_HOST" = a ] || sleep 600', stall_timeout=5)

    assert pair.outcome()["detail"].startswith("b: its preparation has made no progress for 5 s")


def test_so_has_the_copy_of_a_checkpoint(pair):
    script = "import os, time\nprint('training')\nwhile not os.path.exists('go'): time.sleep(0.1), print()"
    pair.launch(script, checkpoint_dir="/job/src/out", stall_timeout=8, stop_grace=1)
    for each in pair:
        each.await_log("training")

    pair.b.node.run("pkill", "-STOP", "-f", "wiretrain-code mirror")
    for each in pair:
        (each.data.current_src / "go").touch()

    assert "on b the copy of the checkpoint has made no progress" in pair.outcome()["detail"]


def test_a_leader_that_returns_to_a_job_that_has_moved_on_stops(pair):
    script = "import time\nprint('training')\ntime.sleep(600)"
    pair.launch(script, min_nodes=1, max_restarts=3, peer_timeout=5, stop_grace=1)
    pair.b.await_log("training")
    pair.a.signal("STOP")
    pair.b.node.run("iptables", "-I", "OUTPUT", "-o", "wg0", "-j", "DROP")
    launches.stop(pair.b.state, "replaced", check_mode=False)
    alone = {"b": pair.plan.launch["nodes"]["b"] | {"node_rank": 0, "first_rank": 0}}
    pair.launch(script, nodes=alone, leader="b")
    wait_for(lambda: pair.b.status()["job"]["number"] == 2, "the new launch")

    pair.b.restart()  # So that no report of the old launch is still on its way.
    pair.a.signal("CONT")

    old = pair.a.await_job("stopped", "failed")
    assert (old["detail"], old["attempt"]) == ("replaced by launch 0002-test", 1)


@pytest.mark.long
def test_a_real_torchruns_chatter_is_no_sign_of_work(tmp_path):
    script = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        time.sleep(600 * dist.get_rank())
        model(torch.ones(2)).sum().backward()
    """
    with supervised(tmp_path, real_torch=True) as pair:
        pair.launch(script, stall_timeout=20, stop_grace=1)

        stalled = pair.a.wait_for("a stall", lambda status: "stall" in (status["job"] or ()))

    (worker,) = stalled["activity"]["workers"]
    assert stalled["activity"]["idle"] > worker["still"] - 5
    assert stalled["job"]["stall"]["rank"] == 1
