"""This code takes over a fleet that release 0.3.0 has provisioned, while a job runs on it."""

import json
import re
import subprocess

from ..waiting import wait_for
from . import faults
from .harness import JOBS, ROOT, Fleet

RELEASE = "ad4bf40"
HOSTS = ["node1", "node2", "node3"]
EARLIER = {"job_name": "earlier", "job_script": "minimal.py"}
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
    """The same lab, driven by the playbooks and the collection of the release."""

    def __init__(self, lab, folder):
        super().__init__(lab, folder)
        folder.mkdir()
        # With a checkout's file modes, as those are part of a job's identity.
        git = ["git", "-C", ROOT, "-c", "safe.directory=*", "-c", "tar.umask=user"]
        tree = subprocess.check_output([*git, "archive", RELEASE])
        subprocess.run(["tar", "-x", "-C", folder], input=tree, check=True)
        self.env["ANSIBLE_COLLECTIONS_PATH"] = str(folder / "collections")

    def playbook_command(self, name, *flags, **variables):
        return ["ansible-playbook", f"wiretrain.fleet.{name}", *self._options(variables), *flags]


def identities(fleet):
    return {
        host: (
            fleet.members(host),
            fleet.inspect(host)["Id"],
            fleet.node(host, "wg show wg0 public-key").stdout,
        )
        for host in HOSTS
    }


def released_supervisors(fleet):
    """The hosts on which the supervisor that is running has the release's files."""
    look = "test -e /run/wiretrain-code/wiretrain_node/protocol.py"
    return [host for host in HOSTS if fleet.node(host, look, check=False).returncode == 0]


def starts(fleet):
    return [int(step) for step in re.findall(r"starts at step (\d+)", fleet.log("node3", "running"))]


def await_snapshot(fleet):
    before = fleet.log("node1", "running").count("every node holds")
    wait_for(lambda: fleet.log("node1", "running").count("every node holds") > before + 1, "a snapshot")


def test_a_fleet_of_the_release_is_taken_over_under_a_job(fleet):
    released = Released(fleet.lab, fleet.folder / "release")
    released.play("site", **EARLIER)
    released.play("train", **RUNNING)
    await_snapshot(fleet)
    before, launch = identities(fleet), fleet.job()["launch"]
    assert released_supervisors(fleet) == HOSTS

    assert f"already running as launch {launch}" in fleet.play("site", **RUNNING).stdout
    await_snapshot(fleet)
    status = json.loads(fleet.cli("status", "--json").stdout)["job"]
    assert (status["launch"], status["state"], status["attempt"]) == (launch, "running", 1)
    assert identities(fleet) == before
    assert "rank 0 weights" in fleet.cli("logs", job_name="earlier").stdout

    # A node that restarts comes back with the new supervisor: first a follower, and then the leader.
    for attempt, host, still_released in ((2, "node2", ["node1", "node3"]), (3, "node1", ["node3"])):
        with faults.killed_container(fleet, host):
            pass
        wait_for(lambda attempt=attempt: len(starts(fleet)) == attempt, f"attempt {attempt}", 150)
        assert released_supervisors(fleet) == still_released
        assert starts(fleet)[-1] > starts(fleet)[-2]
        await_snapshot(fleet)

    reached = starts(fleet)[-1]
    released.play("stop")  # A colleague's controller may not have been upgraded yet.
    wait_for(lambda: not released_supervisors(fleet), "the last supervisor to upgrade itself")
    fleet.play("train", **RUNNING, job_rerun=True)
    assert wait_for(lambda: starts(fleet), "the next launch")[0] > reached
    fleet.play("stop")
    assert "nothing to do" in fleet.play("train", **EARLIER).stdout
    assert fleet.result("node1", "output/model.pt", "earlier").exists()
    assert identities(fleet) == before
