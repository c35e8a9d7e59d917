"""A job's checkpoint and results across launches, hosts and fleets, and state that has been damaged."""

import json

from .harness import JOBS, STATE, wipe

COUNTS = {
    "job_src": str(JOBS),
    "job_script": "counts.py",
    "job_checkpoint_dir": "/job/output/state",
    "job_name": "counts",
    "job_rerun": True,
}


def said(outcome):
    return " ".join(outcome.text.split())


def test_a_checkpoint_follows_the_job_to_other_members_and_to_a_new_fleet(fleet):
    results = fleet.folder / "results/counts"
    fleet.play("provision")
    fleet.use("node1", "node2")
    assert "Starting without a checkpoint" in fleet.play("train", **COUNTS).stdout
    assert (results / "checkpoint/count.json").read_text() == "1"
    assert not list(results.glob("node*/output/state"))
    first = (results / "node1/output/result.txt").read_text()

    fleet.use("node3")
    moved = said(
        fleet.play("train", **COUNTS, job_args="--other", job_results_dir="elsewhere", job_resume="always")
    )
    assert "starts at 1" in moved
    assert "as 0002-" in moved
    assert "although its command was `counts.py`" in moved

    wipe(fleet.lab)
    fleet.use("node1", "node2")
    seeded = said(fleet.play("site", **COUNTS, job_resume_from="elsewhere/counts/checkpoint"))
    assert "[node2 rank1] starts at 2" in seeded
    assert (results / "checkpoint/count.json").read_text() == "3"
    (earlier,) = results.glob("earlier/*")
    assert (earlier / "checkpoint/count.json").read_text() == "1"
    assert (earlier / "node1/output/result.txt").read_text() == first


def test_damaged_state_and_code_are_named_and_made_anew(fleet):
    job = {
        "job_src": fleet.code(train="print('the whole script')"),
        "job_script": "train.py",
        "job_rerun": True,
    }
    fleet.play("site", **job)
    members = fleet.members("node2")
    fleet.lab.host("node2").run(
        f"cd {STATE}; truncate -s 0 mesh/members.json control/job.json data/src/train.py data/blobs/*;"
        "docker restart wiretrain"
    )
    fleet.lab.host("node3").run(f"""cp {STATE}/node.json /tmp/; echo '{{"format": 9}}' >{STATE}/node.json""")

    status = json.loads(fleet.cli("status", "--json").stdout)
    healthy, damaged, newer = status["nodes"]
    assert (status["job"]["state"], healthy["running"], healthy["problems"]) == ("succeeded", True, [])
    assert f"{STATE}/mesh/members.json is damaged" in damaged["problems"][0]
    assert "from a newer wiretrain" in newer["problems"][0]

    fleet.lab.host("node3").run(f"mv /tmp/node.json {STATE}/")
    repaired = said(fleet.play("site", **job))
    assert "[node2 rank1] the whole script" in repaired
    assert "node2: Sent again, as they were cut short: train.py" in repaired
    assert fleet.members("node2") == members
    assert not any(node["problems"] for node in json.loads(fleet.cli("status", "--json").stdout)["nodes"])


def test_what_was_not_sent_is_named_before_the_launch_and_when_the_script_misses_it(mesh):
    src = mesh.code(train="open('data/train.bin')", **{".gitignore": "data/", "data/train.bin": "tokens"})
    (mesh.folder / "src/shared").symlink_to("../elsewhere")

    failed = said(mesh.play("train", job_src=src, job_script="train.py", job_name="missing", ok=False))

    assert "Left out of job_src: data/." in failed
    assert "lead to what is not sent: shared -> ../elsewhere" in failed
    assert "data/ was left out of job_src. If it is ignored or private, job_include" in failed
