"""Launching again, replacing, stopping and interrupting."""

import signal

import pytest

from ..waiting import wait_for
from .harness import STATE

STUBBORN = """
    import os, signal, subprocess, sys, time
    from pathlib import Path

    output = Path("/job/output")
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), (output / f"saved-{sys.argv[1]}").touch()))
    subprocess.Popen("trap '' TERM; setsid sleep 900 &", shell=True).wait()
    print("waiting as", sys.argv[1])
    time.sleep(900)
"""


def job_processes(fleet, host):
    return (
        fleet.lab.host(host)
        .run("pgrep -af 'stubborn[.]py|sleep 90[0]|torchrun[.]py|code shi[m]'", check=False)
        .stdout
    )


@pytest.mark.journey
def test_a_failed_job_is_relaunched_and_a_finished_one_only_on_request(mesh):
    mesh.use("node1")
    script = "import os; again = os.path.exists('tried'); open('tried', 'w'); assert again"
    job = {"job_name": "again", "job_src": mesh.code(flaky=script), "job_script": "flaky.py"}

    assert "AssertionError" in mesh.cli("train", **job, ok=False).stderr
    first = mesh.job()["number"]
    assert "succeeded" in mesh.cli("train", **job).stdout
    assert "nothing to do" in mesh.cli("train", **job, job_secrets={"NEW": "token"}).stdout
    assert mesh.job()["number"] == first + 1
    mesh.cli("train", **job, job_rerun=True)
    assert mesh.job()["number"] == first + 2
    assert len(list(mesh.result("node1", "logs", "again").iterdir())) == 3


def test_interrupt_attach_refuse_replace_and_stop(mesh):
    mesh.use("node1", "node2")
    job = {
        "job_name": "long",
        "job_src": mesh.code(stubborn=STUBBORN),
        "job_script": "stubborn.py",
        "job_stop_grace": 5,
    }

    with mesh.background(mesh.cli_command("train", **job, job_args="one")) as (process, log):
        wait_for(lambda: "[node2 rank1] waiting as one" in log.read_text(), "the job's output")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert "keeps running" in log.read_text()
        assert f"wiretrain stop -i {mesh.inventory}" in log.read_text()
    launch = mesh.await_job("running")["launch"]

    assert "attaching" in mesh.play("train", **job, job_args="one", job_wait=False).stdout
    assert "job_replace=true" in mesh.play("train", **job, job_args="two", ok=False).stdout
    assert (
        "node2: left out by --limit"
        in mesh.play("train", "--limit=node1", **job, job_args="one", ok=False).stdout
    )
    assert mesh.await_job("running")["launch"] == launch

    with mesh.background(mesh.cli_command("train", **job, job_args="two", job_replace=True)) as (
        process,
        log,
    ):
        wait_for(lambda: log.read_text().count("waiting as two") == 2, "the second job's output")
        mesh.cli("stop")
        for host in ("node1", "node2"):
            assert mesh.job(host)["state"] == "stopped"
            assert job_processes(mesh, host) == ""
            saved = mesh.lab.host(host).run(f"cd {STATE}/data/jobs; ls long@*/output/*").stdout.split()
            assert [path.rpartition("/")[2] for path in saved] == ["saved-one", "saved-two"]
        assert process.wait(60) == 0
    assert "has already been stopped" in mesh.play("train", **job, job_args="two").stdout


def test_job_timeout_stops_the_job(mesh):
    mesh.use("node1")
    job = {
        "job_name": "timed",
        "job_src": mesh.code(stubborn=STUBBORN),
        "job_script": "stubborn.py",
        "job_stop_grace": 5,
    }
    output = mesh.play("train", **job, job_args="late", job_timeout=30).stdout
    assert "job_timeout of 30 s reached" in output
    assert mesh.result("node1", "output/saved-late", "timed").exists()
    assert job_processes(mesh, "node1") == ""
