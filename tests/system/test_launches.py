"""What the simulation has stand-ins for: real processes, signals, disks and sockets under a launch."""

import json
import shutil
import signal
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import holdings
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import LaunchDir
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import launches
from wiretrain_node.control.follower import Halt
from wiretrain_node.mesh import pulse
from wiretrain_node.transport import dial
from wiretrain_node.workers import runner

from ..pythons import OLDEST_ON_HOSTS

WAITS = """
    import os, time
    print("waiting")
    while not os.path.exists("go"):
        time.sleep(0.05)
"""


def release(pair):
    for each in pair:
        (each.data.current_src / "go").touch()


def test_a_failed_attempt_is_blamed_and_repeated_on_the_oldest_python(pair):
    pair.launch(
        """
        import os, sys, time
        print("Python %d.%d" % sys.version_info[:2])
        if os.environ["WIRETRAIN_ATTEMPT"] == "1":
            assert os.environ["RANK"] == "0"
            time.sleep(60)
        """,
        max_restarts=1,
    )

    job = pair.outcome()

    assert (job["state"], job["attempt"]) == ("succeeded", 2)
    assert job["restarts"][0]["cause"] == "b: rank 1 exited with status 1"
    assert f"rank1 Python {OLDEST_ON_HOSTS}\n" in pair.b.log


def test_a_stop_warns_the_workers_and_leaves_no_process_however_it_hides(pair):
    pair.launch(
        """
        import ctypes, os, signal, threading, time
        signal.signal(signal.SIGTERM, lambda *_: print("warned"))
        if os.fork() == 0:  # A daemon whose main thread is gone, so that it looks like a zombie.
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            threading.Thread(target=lambda: (time.sleep(0.2), print("hidden"), time.sleep(600))).start()
            ctypes.CDLL(None).syscall({"x86_64": 60, "aarch64": 93}[os.uname().machine], 0)
        time.sleep(600)
        """,
        stop_grace=1,
    )
    for each in pair:
        each.await_log("hidden")

    launches.stop(pair.b.state, "on request", check_mode=False)

    assert pair.outcome()["state"] == "stopped"
    for each in pair:
        assert "warned" in each.log
        assert not each.node.succeeds("pgrep", "--lightweight", "--uid", "nobody", "--runstates", "R,S,D")


def test_a_leader_that_was_frozen_takes_the_blame(pair):
    pair.launch(WAITS, peer_timeout=5, max_restarts=1)
    pair.b.await_job("running")

    pair.a.signal("STOP")
    pair.b.await_job("restarting")
    pair.a.signal("CONT")

    job = pair.a.wait_for("a restart", lambda status: status["job"]["attempt"] == 2)["job"]
    assert job["restarts"][0]["cause"].startswith("a: the node stood still for")


def test_a_verdict_outlasts_a_full_disk_and_a_restart(pair):
    # A record as long as a large fleet's, which does not fit in the room that the deleted secrets leave.
    pair.launch(WAITS, max_restarts=3, started_by="x" * 20_000)
    pair.a.await_job("running")
    pair.a.await_log("waiting")
    pair.a.fill_disk()
    release(pair)
    assert pair.outcome()["state"] == "succeeded"

    pair.a.restart()

    job = pair.a.status()["job"]
    assert (job["state"], job["attempt"]) == ("succeeded", 1)


def test_a_full_disk_is_named_and_burns_no_restarts(pair):
    # A second failure on a could end the next attempt before b has heard of it.
    fails_once = '    exit(1) if os.environ["WIRETRAIN_ATTEMPT"] == "1" else time.sleep(600)'
    pair.launch(WAITS + fails_once, max_restarts=9)
    pair.b.await_job("running")
    pair.b.await_log("waiting")
    pair.b.fill_disk()
    (pair.a.data.current_src / "go").touch()

    job = pair.outcome()

    assert (job["state"], job["failure"]["host"], job["attempt"]) == ("failed", "b", 2)
    assert "No space left on device" in job["detail"]


@pytest.mark.parametrize("place", ["/job/src/out", "/job/src/out/ckpt.json"], ids=["folder", "file"])
@pytest.mark.parametrize("ending", ["succeeded", "stopped"])
def test_the_last_save_is_copied_and_the_next_launch_says_what_it_resumes_from(pair, place, ending):
    script = f"""
        import os, signal, sys, time
        def save(*_):
            if os.environ["RANK"] == "0":
                os.makedirs("out", exist_ok=True)
                open("out/ckpt.json", "w").write("7")
            sys.exit()
        if "--resume" in sys.argv:
            sys.exit(print("resumed at", open("out/ckpt.json").read()))
        signal.signal(signal.SIGTERM, save)
        print("training")
        time.sleep({600 if ending == "stopped" else 0})
        save()
    """
    pair.launch(script, checkpoint_dir=place, resume_args=["--resume"])
    for each in pair:
        each.await_log("training")
    if ending == "stopped":
        launches.stop(pair.a.state, "on request", check_mode=False)
    assert pair.outcome()["state"] == ending
    assert "Starting without a checkpoint" in pair.a.log
    assert "was not copied" not in pair.a.log
    shutil.rmtree(pair.a.data.snapshots("default"))
    shutil.rmtree(pair.a.data.current_src / "out")

    pair.launch(script, checkpoint_dir=place, resume_args=["--resume"])

    assert pair.outcome()["state"] == "succeeded"
    assert f"Resuming from the checkpoint in {place}: ckpt.json, written by a at" in pair.a.log
    assert "rank0 resumed at 7" in pair.a.log


def test_what_a_member_sends_cannot_end_a_supervisor_and_another_protocol_is_named(pair):
    pair.a.status()
    pair.b.status()
    address = pair.a.state.members.require()["table"]["members"]["a"]["address"]
    sender = f"""
import socket
datagrams = socket.socket(type=socket.SOCK_DGRAM)
datagrams.bind(("", 700))
lines = b"[" * 60000, b'{{"version": 2, "op": "heartbeat"}}', b'{{"version": 1, "op": "heartbeat"}}'
for port, line in enumerate(lines, 701):
    connection = socket.create_connection(("{address}", {dial.PORT}), 60, ("", port))
    datagrams.sendto(line, ("{address}", {pulse.PORT}))
    connection.sendall(line + b"\\n")
    print(connection.makefile().readline(), end="")
"""

    answers = [
        json.loads(line)["refused"] for line in pair.b.node.run(sys.executable, "-c", sender).splitlines()
    ]

    assert "is not JSON" in answers[0]
    assert "from another release" in answers[1]
    assert "lacks report" in answers[2]
    pair.launch("pass")
    assert pair.outcome()["state"] == "succeeded"


def test_a_job_that_locks_itself_out_of_its_folder_can_run_again(pair):
    script = "import os; os.chmod('train.py', 0); os.chmod('/job/src', 0)"
    for _ in range(2):
        pair.launch(script)
        assert pair.outcome()["state"] == "succeeded"


def test_an_empty_record_is_taken_from_its_copy_and_a_finished_job_does_not_train_again(pair):
    pair.launch("pass")
    finished = pair.outcome()
    pair.a.state.job.path.write_text("")

    pair.a.restart()

    assert pair.a.status()["job"] == finished


def test_workers_get_sigterm_while_their_torchrun_still_runs(tmp_path, monkeypatch):
    launch = {"name": "job", "nodes": {"a": {"procs": 1}}, "stop_grace": 30, "max_restarts": 1}
    node = runner.Runner({"host": "a", "launch": launch, "user": "1:1"}, LaunchDir(tmp_path), None, Mock())
    told = []
    node.phase, node._children = (
        "running",
        {"torchrun": SimpleNamespace(pid=1, kill=lambda: told.append("torchrun"))},
    )
    monkeypatch.setattr(node, "_processes", lambda: [1, 2])
    monkeypatch.setattr(
        runner, "_signal", lambda processes, number: told.extend((pid, number) for pid in processes)
    )

    node.halt(Halt(5))

    assert told == [(2, signal.SIGTERM), "torchrun"]


def test_a_stop_copies_the_save_of_a_host_that_takes_longer_than_rank_0(pair):
    pair.launch(
        """
        import os, signal, sys, time
        def save(*_):
            time.sleep(2 * int(os.environ["RANK"]))
            os.makedirs("out", exist_ok=True)
            open(f"out/part{os.environ['RANK']}.json", "w").write("7")
            sys.exit()
        signal.signal(signal.SIGTERM, save)
        print("training")
        time.sleep(600)
        """,
        checkpoint_dir="/job/src/out",
    )
    for each in pair:
        each.await_log("training")

    launches.stop(pair.a.state, "on request", check_mode=False)

    snapshot = holdings.snapshot_state(pair.a.data, "default")["snapshots"][0]
    assert snapshot["files"].keys() == {"part0.json", "part1.json"}
