"""Whenever the controller dies, the next run completes the work."""

import signal
from pathlib import Path

import pytest

from .checks import identities, peers
from .harness import STATE


def complete_despite_crashes(fleet, playbook, crash_in, **variables):
    """Each run gets one task further before it is killed. Return the tasks that it was killed in."""
    record = fleet.folder / f"crashes-{playbook}"
    record.touch()
    plain = fleet.env
    fleet.env = plain | {
        "ANSIBLE_CALLBACK_PLUGINS": str(Path(__file__).parent / "callbacks"),
        "CRASH_RECORD": str(record),
        "CRASH_IN": crash_in,
    }
    # With one fork, each crash leaves the hosts in different states.
    while (outcome := fleet.play(playbook, "--forks=1", ok=None, **variables)).status == -signal.SIGKILL:
        pass
    fleet.env = plain
    assert outcome.status == 0, outcome.text[-4000:]
    return record.read_text()


@pytest.mark.parametrize("crash_in", ["changing tasks", pytest.param("every task", marks=pytest.mark.chaos)])
def test_each_playbook_completes_after_crashes(fleet, crash_in):
    fleet.use("node1", "node2")
    script = "import os, time; open('/job/output/done', 'w'); time.sleep(int(os.environ['SECONDS_TO_RUN']))"
    job = {"job_src": fleet.code(work=script, **{"ballast.txt": "0" * (300 << 10)}), "job_script": "work.py"}

    crashes = complete_despite_crashes(fleet, "site", crash_in, **job, job_env={"SECONDS_TO_RUN": 0})
    for task in (
        "Create the host's key",
        "Store the member",
        "Run the container",
        "Send the code",
        "on the leader",
        "Fetch",
    ):
        assert task in crashes
    assert fleet.job()["state"] == "succeeded"
    assert fleet.result("node2", "output/done").exists()

    fleet.play("train", **job, job_env={"SECONDS_TO_RUN": 900}, job_wait=False)
    before = identities(fleet, "node1")
    assert "Create the next key" in complete_despite_crashes(fleet, "rotate_keys", crash_in)
    after = identities(fleet, "node2")
    assert all(after[host][1] != before[host][1] for host in before)
    assert peers(fleet, "node1") == {after["node2"][1]: "10.100.10.2"}
    assert fleet.job()["state"] == "running"

    assert "Stop the job" in complete_despite_crashes(fleet, "stop", crash_in)
    assert fleet.job("node2")["state"] == "stopped"
    assert "Remove the keys" in complete_despite_crashes(fleet, "teardown", crash_in, mesh_teardown=True)
    for host in fleet.lab.hosts[:2]:
        assert host.run(f"docker ps -aq; ls {STATE}").stdout.split() == ["data", "lock"]
