"""Two users on one fleet, with the default name, from the installed wheel."""

import json
import re

import pytest

from ..waiting import wait_for
from .harness import STATE, Fleet

TRAIN = """
    import os, sys, time, torch
    from pathlib import Path
    from wiretrain_torch import Checkpoints

    rate, checkpoints = float(sys.argv[1]), Checkpoints()
    resumed = checkpoints.load()
    checkpoints.save(1, resumed.state if resumed else {"rate": rate})
    Path("/job/output/result").write_text(f"{rate} from {resumed and resumed.state['rate']}")
    sys.exit(rate < 0)
"""
READS = """
    import pathlib, time
    text = pathlib.Path("/job/data/text/input.txt")
    before = text.read_text()
    print("begins with", before)
    while not pathlib.Path("/job/home/go").exists():
        time.sleep(0.1)
    pathlib.Path("/job/output/result").write_text(f"{before} {text.read_text()}")
"""


class User(Fleet):
    """Works in the project's own folder."""

    def code(self, **files):
        return super().code(
            **{f"../{name}{'' if '.' in name else '.py'}": text for name, text in files.items()}
        )


@pytest.fixture
def users(fleet):
    fleet.play("provision")

    def user(name):
        (folder := fleet.folder / name).mkdir()
        own = User(fleet.lab, folder, fleet.venv)
        own.code(
            train=TRAIN, reads=READS, owner=f"# {name}", evaluate="print(open('/job/output/result').read())"
        )
        own.env["ANSIBLE_HOME"] = str(fleet.folder / ".ansible")
        return own

    return user("ada"), user("bob")


def results(user):
    return sorted(path.read_text() for path in user.folder.glob("results/**/output/result"))


def await_all(user):
    def have_ended():
        return all(job["ended"] for job in json.loads(user.cli("jobs", "--json").stdout)["jobs"])

    wait_for(have_ended, "all launches to end", 240)


def test_a_sweep_through_the_queue_one_fetch_and_a_clean(users):
    ada, bob = users
    for rate in ("0.1", "0.2", "0.3", "0.4"):
        ada.cli("train", "--queue", "--detach", "--hosts=1", "train.py", rate)
    bob.cli("train", "--queue", "--detach", "--hosts=1", "train.py", "9")
    await_all(ada)

    fetched = ada.cli("fetch").stdout
    cleaned = ada.cli("clean").stdout

    assert results(ada) == [f"{rate} from None" for rate in (0.1, 0.2, 0.3, 0.4)]
    assert [path.read_text() for path in ada.folder.glob("results/default/*/output/result")] == [
        "0.4 from None"
    ]
    assert re.findall(r"It ran train.py (\S+)", fetched) == ["0.1", "0.2", "0.3", "0.4"]
    assert (cleaned.count(" goes"), cleaned.count("its owner has not fetched")) == (4, 1)
    bob.cli("fetch")
    assert results(bob) == ["9.0 from None"]


def test_a_changed_job_asks_and_a_missed_file_is_traced_to_its_run(users):
    ada, _ = users
    ada.cli("train", "--hosts=node1", "train.py", "-1", ok=False)

    asked = " ".join(ada.cli("train", "--hosts=node1", "train.py", "1", ok=False).stderr.split())
    ada.cli("train", "--hosts=node1", "--resume", "train.py", "1")
    missed = " ".join(ada.cli("train", "--hosts=node1", "evaluate.py", ok=False).stderr.split())
    evaluated = ada.cli("train", "--hosts=node1", "--resume", "evaluate.py").stdout

    assert re.search("its command was `train.py -1`.* --resume.* --fresh", asked)
    assert re.search("/job/output/result is in the run of launch 0002-.* pass --resume", missed)
    assert "[node1 rank0] 1.0 from -1.0" in evaluated


def test_jobs_keep_their_version_of_a_dataset_and_no_private_file_travels(users):
    ada, bob = users
    for user in users:
        user.code(
            **{
                "text/input.txt": "one",
                "text/same.txt": "same",
                "text/a[1]*/.env": "hunter2",
                ".env": "hunter2",
            }
        )
    assert "Left out as private: a[1]*/.env" in ada.cli("push", "text").stdout
    ada.cli("train", "--detach", "reads.py")
    wait_for(lambda: all("begins with" in ada.log(host.name) for host in ada.lab.hosts), "the first job")
    ada.code(**{"text/input.txt": "two"})
    assert "keeps the version" in ada.cli("push", "text").stdout
    bob.cli("train", "--queue", "--detach", "reads.py")
    assert "pass --replace" in bob.cli("push", "text", ok=False).stderr
    bob.code(**{"text/input.txt": "three"})
    bob.cli("push", "--replace", "text")
    host = ada.lab.host("node3")
    inodes = host.run(f"stat -c %i {STATE}/data/versions/text/*/same.txt").stdout.split()

    shown = ada.cli(
        "exec",
        "gpus",
        "--",
        "sh",
        "-c",
        "touch ~/go; echo $WIRETRAIN_HOST; [ $WIRETRAIN_HOST != node2 ]",
        ok=False,
    )
    await_all(ada)

    assert sorted(shown.stdout.splitlines()) == [f"[node{n}] node{n}" for n in (1, 2, 3)]
    assert (shown.status, shown.stderr.strip()) == (1, "node2: exited with status 1")
    for user in users:
        user.cli("fetch")
    assert (results(ada), results(bob)) == (["one one"] * 3, ["two two"] * 3)
    assert (len(inodes), len(set(inodes)) < 3) == (3, True)
    assert ada.cli("exec", "node3", "--", "cat", "/job/data/text/input.txt").stdout == "three"
    assert host.run(f"grep -rl hunter2 {STATE}/data", check=False).stdout == ""
    ada.cli("clean", "--dataset=text")
    assert host.run(f"find {STATE}/data/data {STATE}/data/versions -name '*.txt'").stdout == ""


def test_a_queued_launch_waits_for_the_host_that_has_its_runs_files(users):
    ada, _ = users
    ada.cli("train", "--queue", "--detach", "--hosts=node3", "train.py", "1")
    await_all(ada)

    evaluated = ada.cli("train", "--queue", "--hosts=1", "--resume", "evaluate.py").stdout

    assert "[node3 rank0] 1.0 from None" in evaluated
