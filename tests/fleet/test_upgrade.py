"""This code takes over a fleet that an earlier release has provisioned, while a job runs on it."""

import json
import re
import subprocess

import pytest

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer.collection import supervisor_version

from ..waiting import wait_for
from . import faults
from .harness import JOBS, ROOT, Fleet

RELEASES = {"0.3.0": "ad4bf40", "0.4.0": "2334307"}
HOSTS = ["node1", "node2", "node3"]
RUNNING = {
    "job_name": "running",
    "job_src": str(JOBS),
    "job_script": "saves_on_rank_0.py",
    "job_checkpoint_dir": "out",
    "job_resume_args": "--resume",
    "job_max_restarts": 3,
    "job_wait": False,
}


class Released(Fleet):
    """The same lab, driven by the playbooks and the collection of a release."""

    def __init__(self, fleet, commit):
        folder = fleet.folder / "release"
        super().__init__(fleet.lab, folder, fleet.venv)
        folder.mkdir()
        # With a checkout's file modes, as those are part of a job's identity.
        git = ["git", "-C", ROOT, "-c", "safe.directory=*", "-c", "tar.umask=user"]
        tree = subprocess.check_output([*git, "archive", commit])
        subprocess.run(["tar", "-x", "-C", folder], input=tree, check=True)
        self.env["ANSIBLE_COLLECTIONS_PATH"] = str(folder / "collections")


def identities(fleet):
    return {
        host: (
            fleet.members(host),
            fleet.inspect(host)["Id"],
            fleet.node(host, "wg show wg0 public-key").stdout,
        )
        for host in HOSTS
    }


def supervisors(fleet):
    """The versions of those that are running."""
    return {fleet.ask(host)["version"] for host in HOSTS}


def starts(fleet):
    return [int(step) for step in re.findall(r"starts at step (\d+)", fleet.log("node3", "running"))]


def await_snapshot(fleet):
    before = fleet.log("node1", "running").count("every node holds")
    wait_for(lambda: fleet.log("node1", "running").count("every node holds") > before + 1, "a snapshot")


@pytest.mark.parametrize("release", RELEASES)
def test_a_job_of_an_earlier_release_runs_on_and_is_resumed_by_this_one(fleet, release):
    released = Released(fleet, RELEASES[release])
    # The same files for both controllers. With each one's own bundled examples, it would be another job.
    examples = str(released.folder / "train/examples")
    earlier = {"job_name": "earlier", "job_src": examples, "job_script": "minimal.py"}
    released.play("site", **earlier)
    released.play("train", **RUNNING)
    await_snapshot(fleet)
    before, launch, (old,) = identities(fleet), fleet.job()["launch"], supervisors(fleet)
    assert old != supervisor_version()

    assert "keeps another release's supervisor for the job 'running'" in fleet.cli("up").stderr
    assert f"already running as launch {launch}" in fleet.play("site", **RUNNING).stdout
    await_snapshot(fleet)
    status = json.loads(fleet.cli("status", "--json").stdout)["job"]
    assert (status["launch"], status["state"], status["attempt"]) == (launch, "running", 1)
    assert identities(fleet) == before
    assert "rank 0 weights" in fleet.cli("logs", job_name="earlier").stdout

    # Docker starts the follower again. The leader is started by `up`, which finds no supervisor to ask.
    for attempt, host in ((2, "node2"), (3, "node1")):
        with faults.killed_container(fleet, host):
            if host == "node1":
                fleet.cli("up")
        wait_for(lambda attempt=attempt: len(starts(fleet)) == attempt, f"attempt {attempt}", 150)
        assert supervisors(fleet) == {old}
        assert starts(fleet)[-1] > starts(fleet)[-2]
        await_snapshot(fleet)

    reached = starts(fleet)[-1]
    fleet.cli("stop")
    fleet.cli("fetch")
    log = max(fleet.result("node3", "logs", "running").glob("*/output-*.log")).read_text()
    assert f"starts at step {reached}" in log
    assert (fleet.folder / "results/running/checkpoint/ckpt.pt").exists()
    assert supervisors(fleet) == {old}

    fleet.cli("run", "--rerun", **RUNNING)
    assert supervisors(fleet) == {supervisor_version()}
    assert wait_for(lambda: starts(fleet), "the next launch")[0] > reached
    fleet.cli("stop")
    assert "nothing to do" in fleet.play("train", **earlier).stdout
    assert fleet.result("node1", "output/model.pt", "earlier").exists()
    assert identities(fleet) == before
